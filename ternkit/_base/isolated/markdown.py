"""Renders a reply's Markdown as HTML that runs nothing and loads nothing."""

import re
from collections.abc import Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.common.utils import escapeHtml
from markdown_it.token import Token

_LINK_ATTRIBUTES = 'target="_blank" rel="noopener noreferrer"'
_LINE_END = re.compile(r"\r\n?|\n")


class _Markdown(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))


def _link_open(renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    link = tokens[index]
    return f"<a{renderer.renderAttrs(link)} {_LINK_ATTRIBUTES}>" if link.attrs["href"] else "<a>"


def _image(renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    """A link to the image. Loading it would tell its host whatever the model has put into the address."""
    address = escapeHtml(str(tokens[index].attrs["src"]))
    label = escapeHtml(tokens[index].content) or address
    return f'<a href="{address}" {_LINK_ATTRIBUTES}>{label}</a>' if address else label


def _cell_open(renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    """A table's cell, aligned by a class, since the page's policy forbids `style`."""
    side = str(tokens[index].attrs.get("style", "")).removeprefix("text-align:")
    return f'<{tokens[index].tag} class="{side}">' if side else f"<{tokens[index].tag}>"


# Without link references, no block depends on another, and so each is rendered once.
_MARKDOWN = _Markdown("js-default", {"html": False, "breaks": True}).disable("reference")
_MARKDOWN.add_render_rule("link_open", _link_open)
_MARKDOWN.add_render_rule("image", _image)
_MARKDOWN.add_render_rule("th_open", _cell_open)
_MARKDOWN.add_render_rule("td_open", _cell_open)


def answer(text: str) -> dict[str, str]:
    """Renders a text that may yet grow.

    `settled` is the HTML of the blocks that no further text can change. `rest` is the text after them, and `open` is
    its HTML.
    """
    line_starts = [0, *(match.end() for match in _LINE_END.finditer(text))]
    tokens = _MARKDOWN.parse(text)
    cut = 0
    line = 0
    for index, token in enumerate(tokens):
        token.hidden = False  # an item of a list is always a paragraph, so that a later blank line does not rebuild it
        # Until its first line is whole, a block may still join the one before it: "2" becomes the item "2. Stir".
        deciding = 2 if token.type == "table_open" else 1  # lines
        if token.level == 0 and token.map and token.map[0] + deciding < len(line_starts):
            cut = index
            line = token.map[0]
    return {"settled": _html(tokens[:cut]), "open": _html(tokens[cut:]), "rest": text[line_starts[line] :]}


def _html(tokens: Sequence[Token]) -> str:
    return _MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {})
