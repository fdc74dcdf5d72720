"""Where two texts differ, word by word."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

_UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
TIMESTAMP = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:?\d\d)?"
ALIGNED_TOKENS = 20_000
"""Aligning takes up to quadratic time, so a longer stretch of differing text is not aligned."""

# In scripts without spaces, such as Chinese, each character is a word.
_WORD = r"[^\W_\u0e00-\u0eff\u3040-\u9fff]+"
_NUMBER = r"(?:(?<![0-9A-Za-z])-)?(?:\d+(?:[.:]\d+){1,8}|\d+(?![0-9A-Za-z]))"
_TOKEN = re.compile(rf"{_UUID}|{TIMESTAMP}|{_NUMBER}|{_WORD}|.", re.DOTALL)


class TextChange(NamedTuple):
    """The tokens of one text that the other replaces, and the tokens that replace them."""

    old: slice
    new: slice


def tokens(text: str) -> list[str]:
    """Words, numbers, times and UUIDs, and each character between them. Joined, they are the text."""
    return _TOKEN.findall(text)


def is_word(token: str) -> bool:
    return token[-1].isalnum()


def changes(old: Sequence[str], new: Sequence[str]) -> list[TextChange] | None:
    """The changes from `old` to `new` in order, or None if the texts are too long to align."""
    if len(old) == len(new):
        places = [i for i, (a, b) in enumerate(zip(old, new, strict=True)) if a != b]
        if all(is_word(old[i]) and is_word(new[i]) for i in places):
            return [TextChange(slice(i, i + 1), slice(i, i + 1)) for i in places]
    start = shared_start(old, new)
    end = shared_start(old[start:][::-1], new[start:][::-1])
    middles = old[start : len(old) - end], new[start : len(new) - end]
    if max(map(len, middles)) > ALIGNED_TOKENS:
        return None
    return [
        TextChange(slice(start + i, start + j), slice(start + k, start + m))
        for operation, i, j, k, m in SequenceMatcher(None, *middles).get_opcodes()
        if operation != "equal"
    ]


def shared_start(a: Sequence[str], b: Sequence[str]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
