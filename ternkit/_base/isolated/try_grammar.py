"""Compiles a grammar only to show that it can be done within the limits. Its errors show again in the parent."""

import llguidance

_BYTES = llguidance.LLTokenizer("byte")


def answer(lark: str) -> dict[str, str]:
    llguidance.LLMatcher(_BYTES, lark, log_level=0).compute_bitmask()
    return {}
