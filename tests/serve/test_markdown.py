"""The Markdown that the server renders for the chat page."""

import json
import random
from contextlib import ExitStack, closing
from html.parser import HTMLParser
from unittest import mock

import pytest

import ternkit
from serving import serving, until
from ternkit._base.isolated.markdown import answer
from ternkit._serve.chat_page import MAX_BODY

BLOCKS = ["1", ". ", "- ", "#", "> ", "```", "~~~", "    ", " ", "|a|b|", "|-|:-:|", "===", "---", "**", "`", "é😀"]
BLOCKS += ["[a]", "[a]: http://a", "text", "\n", "\n", "\n", "\n\n", "\r\n", "\r"]
HOSTILE = ["<script>", "<img src=x onerror=a()>", "<!--", "![", "[", "](", ")", "<", ">", '"', "'", " ", "\\", "\n"]
HOSTILE += ["javascript:a()", "JaVa&#115;cript:a", "data:image/png;base64,", "//a", "http://a", "```", " onclick="]
HOSTILE += ["![a](http://a", "[a](", "![a](", "|a|\n|-:|\n"]
TAGS = {"p", "br", "a", "pre", "code", "blockquote", "ul", "li", "table", "thead", "tbody", "tr", "th", "td"}


def whole(text):
    parts = answer(text)
    return parts["settled"] + parts["open"]


def test_a_text_in_pieces_is_rendered_as_it_is_whole():
    rng = random.Random(0)
    settled_early = 0
    for _ in range(300):
        text = "".join(rng.choices(BLOCKS, k=25))
        settled = ""
        parts = {"rest": ""}
        for character in text:
            parts = answer(parts["rest"] + character)
            settled += parts["settled"]
        assert settled + parts["open"] == whole(text), text
        settled_early += bool(settled)
    assert settled_early > 200


def test_no_text_gives_a_tag_or_an_address_that_could_do_harm():
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    rng = random.Random(0)
    for _ in range(3000):
        parser.feed(whole("".join(rng.choices(HOSTILE, k=8))))
    assert {tag for tag, _ in found} <= TAGS
    assert {name for _, attributes in found for name in attributes} <= {"href", "title", "target", "rel", "class"}
    links = [attributes for tag, attributes in found if tag == "a" and attributes]
    assert len(links) > 30 and all(link["rel"] == "noopener noreferrer" for link in links)
    assert all(link["href"].startswith("http://") for link in links)


@pytest.fixture(scope="module")
def live():
    with serving(ternkit.load("default", threads=1), "secret") as server:
        yield server


def test_the_route(live):
    status, body = live.fetch("/page/markdown", {"text": "# A\n*b*\n"})
    assert (status, json.loads(body)) == (
        200,
        {"settled": "<h1>A</h1>\n", "open": "<p><em>b</em></p>\n", "rest": "*b*\n"},
    )
    assert live.fetch("/page/markdown", {"text": "a"}, Authorization="")[0] == 401
    assert live.fetch("/page/markdown", {"text": 1})[0] == 400
    assert live.fetch("/page/markdown", b"{}", **{"Content-Length": MAX_BODY + 1})[0] == 413
    assert live.fetch("/page/..")[0] == live.fetch("/page/other.js")[0] == 404
    with mock.patch("ternkit._base.isolated.MAX_SECONDS", 0.01):
        status, body = live.fetch("/page/markdown", {"text": "*a* " * 100_000})
    assert status == 400 and "rendering it takes more than" in body


def test_only_so_many_texts_wait(live, caplog):
    with ExitStack() as stalled:
        for _ in range(40):
            stalled.enter_context(closing(live.send("/page/markdown", b"{", **{"Content-Length": 2})))
        until(lambda: live.fetch("/page/markdown", {"text": "a"})[0] == 429)
    until(lambda: live.fetch("/page/markdown", {"text": "a"})[0] == 200)
    assert not any(record.exc_info for record in caplog.records)
