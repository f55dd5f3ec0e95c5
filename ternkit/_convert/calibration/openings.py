"""The first words of the texts that a model writes for its own calibration. TOPIC stands for one of `TOPICS`."""

TOPICS = """
    volcanoes; the Roman Empire; jazz; vaccines; chess; coral reefs; inflation; the printing press; black holes; bread;
    elections; the Second World War; football; railways; photosynthesis; Buddhism; copyright; the Amazon River; opera;
    cryptography; sleep; medieval castles; whales; hurricanes; video games; the Silk Road; probability; democracy;
    Japanese cinema; batteries; wine; the Moon landing; genetics; bridges; Greek myths; climate change; insurance;
    the Olympic Games; birds of prey; calculus; Renaissance painting; the internet; ancient Egypt; gardening; warships
"""

PROSE = (
    "An introduction to TOPIC\n\n",
    "The history of TOPIC begins",
    "From the encyclopedia\n\nThe term",
    "He was born in",
    "She is best known for",
    "The town lies on",
    "The species was first described in",
    "The album was released in",
    "The battle began on the morning of",
    "LONDON, Tuesday - Officials said",
    "In the second half of the match,",
    "Shares fell sharply after",
    "Abstract. We study",
    "Theorem 2. Let",
    "Problem: A farmer has",
    "Patients with",
    "1. Definitions. In this Agreement,",
    "Ingredients:\n- 2 cups",
    "Q: What should I know about TOPIC?\nA:",
    "honestly i never really got TOPIC, but",
    "Review: two stars. I bought this",
    "Dear Ms. Okafor,\n\nThank you for",
    "| Year | Name | Result |\n|---|---|---|\n|",
    "Chapter 1\n\nIt was nearly dark when",
    '"You cannot mean it," said',
    "Once upon a time, there was",
    "I remember the summer when my",
    "And it came to pass in those days, that",
    "It is a truth too seldom considered by gentlemen of fortune, that",
    "A sonnet\n\nWhen I behold the",
    "The night is long, the road is cold,\nAnd",
    "ACT II. SCENE 1. A hall in the castle.\n\nKING:\nWhat news, my lord?",
    "INT. KITCHEN - NIGHT\n\nANNA:\nWhere were you?\n\nTOM:\n",
    "Interviewer: How did you become interested in TOPIC?\n",
    "Friends and fellow citizens, we",
)

CODE = (
    "import os\nimport sys\n\n\ndef",
    '"""Tools for working with TOPIC."""\n\nimport',
    "class Parser:\n    def __init__(self,",
    "import numpy as np\n\n# Compute the",
    "        if not self.closed:\n            raise",
    "#include <stdio.h>\n#include <stdlib.h>\n\nstatic int",
    "template <typename T>\nclass",
    "const express = require('express');\n",
    "export default function",
    "package org.example;\n\nimport java.util.List;\n\npublic class",
    "use std::collections::HashMap;\n\npub fn",
    'package main\n\nimport (\n\t"fmt"',
    "#!/bin/bash\nset -e\n\n#",
    "-- A database about TOPIC\nCREATE TABLE",
    '<!DOCTYPE html>\n<html lang="en">\n<head>',
    '{\n  "name": "TOPIC",\n  "',
    "\\documentclass{article}\n\\begin{document}\n",
    "## Usage\n\nInstall the package, and then:\n\n```",
)

# One sentence in each language, English first. How likely a model finds each shows which languages it knows.
LANGUAGES = (
    "Yesterday we walked through the old town, and then we talked for a long time about",
    "Hier, nous nous sommes promenés dans la vieille ville, puis nous avons longtemps parlé de",
    "Ayer paseamos por la ciudad vieja y luego hablamos durante mucho tiempo sobre",
    "Gestern sind wir durch die Altstadt gegangen, und dann haben wir lange gesprochen über",
    "Ieri abbiamo passeggiato per la città vecchia e poi abbiamo parlato a lungo di",
    "Ontem passeámos pela cidade velha e depois falámos durante muito tempo sobre",
    "Gisteren liepen we door de oude stad, en daarna praatten we lang over",
    "Wczoraj spacerowaliśmy po starym mieście, a potem długo rozmawialiśmy o",
    "Вчера мы гуляли по старому городу, а потом долго говорили о",
    "Dün eski şehirde yürüdük ve sonra uzun süre konuştuk. Konumuz",
    "Kemarin kami berjalan-jalan di kota tua, lalu kami lama berbicara tentang",
    "Hôm qua chúng tôi đi dạo qua phố cổ, rồi nói chuyện rất lâu về",
    "مشينا أمس في المدينة القديمة، ثم تحدثنا طويلاً عن",
    "कल हम पुराने शहर में घूमे, और फिर हमने देर तक बात की कि",
    "昨天我们在老城里散步，然后聊了很久关于",
    "昨日は旧市街を散歩して、それから長い間話しました。話題は",
    "어제 우리는 구시가지를 걸었고, 그러고 나서 오랫동안 이야기했다. 주제는",
)

REQUESTS = (
    "Explain TOPIC to a child.",
    "What are the most important facts about TOPIC?",
    "Write a short story that involves TOPIC.",
    "Write a poem about TOPIC.",
    "Write a small program that has to do with TOPIC, and explain it.",
    "Make up a maths problem about TOPIC, and solve it step by step.",
    "Draft an email that invites my colleagues to a talk on TOPIC.",
    "Give me three books about TOPIC as JSON.",
    "My friend says that TOPIC is overrated. What do you think?",
    "Plan a week of lessons on TOPIC.",
    "Write two sentences about TOPIC, and translate them into French.",
    "hi! i have an exam on TOPIC tomorrow and i'm nervous, any tips?",
)
