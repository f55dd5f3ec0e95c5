"""`python quiz.py MODEL` asks the questions of questions.jsonl, and counts the replies that hold the answer."""

import json
import sys
from pathlib import Path

import ternkit

rows = [json.loads(line) for line in Path(__file__).with_name("questions.jsonl").read_text().splitlines()]
replies = ternkit.load(sys.argv[1]).chat_many([row["question"] for row in rows], max_tokens=30, temperature=0)
right = 0
for row, reply in zip(rows, replies, strict=True):
    is_right = row["answer"].lower() in reply.text.lower()
    right += is_right
    print("right" if is_right else "wrong", row["question"], repr(reply.text))
print(f"{right} of {len(rows)}")
