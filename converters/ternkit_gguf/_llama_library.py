"""A program that asks llama-cpp-python about a file. It has its own process, because llama.cpp aborts on some files.

It takes a request as JSON on standard input, and saves the answer as an array in the file that the request names.
"""

import importlib
import json
import sys

import numpy as np


def main() -> None:
    request = json.load(sys.stdin)
    llama = importlib.import_module("llama_cpp").Llama  # which is optional, and no dependency
    if "text" in request:
        answer = llama(request["model"], vocab_only=True).tokenize(request["text"].encode(), special=True)
    else:
        ids = request["ids"]
        threads = {"n_threads": request["threads"], "n_threads_batch": request["threads"]}
        model = llama(request["model"], n_ctx=len(ids) + 8, logits_all=True, **threads)
        model.eval(ids)
        answer = model.scores[: len(ids)]
    np.save(request["answer"], answer)


if __name__ == "__main__":
    main()
