"""Reads the TOML that people type, for settings and scenarios, and explains its usual mistakes."""

import io
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gateway.settings.models import CannotRun

_BACKSLASHES = "Put text with backslashes in 'single quotes'."
_HINTS_BY_LINE = {
    "```": "Remove the ``` lines of the Markdown code block.",
    "\N{NO-BREAK SPACE}": "That line holds a no-break space, which TOML does not take for a space.",
    "\N{LEFT DOUBLE QUOTATION MARK}": 'That line holds curly quotes, and TOML needs "straight" ones.',
}
_HINTS_BY_ERROR = {
    "Invalid value": 'Text needs quotes: key = "text".',
    "Unescaped '\\'": _BACKSLASHES,
    "Invalid hex value": _BACKSLASHES,
}


def parse_toml(content: bytes, file: Path, parse_float: Callable[[str], Any] = float) -> dict[str, Any]:
    """Raises `CannotRun`, with a message that names `file` and quotes no line, since it may hold a secret."""
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
        return tomllib.loads(text, parse_float=parse_float)
    except UnicodeError:
        raise CannotRun(f"Cannot read {file}: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as problem:
        raise CannotRun(f"{file} is not valid TOML: {problem}. {_hint(str(problem), text)}".strip()) from None


def _hint(error: str, text: str) -> str:
    number = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(number[1]) - 1] if number else ""
    hints = [hint for mark, hint in _HINTS_BY_LINE.items() if mark in line]
    hints += [hint for start, hint in _HINTS_BY_ERROR.items() if error.startswith(start)]
    return hints[0] if hints else ""
