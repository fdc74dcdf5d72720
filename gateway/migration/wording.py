"""Numbers, times, names and errors, as the status says them."""

import json
import re
from collections.abc import Sequence

from msgspec import Raw

from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import Response, field
from gateway.settings.secrets import SHORTEST_SECRET

NAME_CHARACTERS = 80
ERROR_CHARACTERS = 120
_READ_BYTES = 1 << 16
_VALUES = re.compile(r"""(?<!\w)(?:'[^']*'?|"[^"]*"?)|\S+@\S+|[\w-]*\d{4}[\w-]*""")
_JSON_STRING = re.compile(rb'("(?:[^"\\]++|\\.)*+")(\s*:)?')


def clip(text: str, characters: int = NAME_CHARACTERS) -> str:
    return text if len(text) <= characters else text[: characters - 1] + "…"


def error_in(response: Response, arguments: Raw | None = None) -> str:
    """The first line of a failed response, without what looks like a value, so that like errors add up."""
    if response.error:
        return f"{_without_values(response.error.message, arguments)} ({response.error.code})"
    result = response.result or {}
    try:
        blocks = field(result, "content", list) if len(result.get("content", b"")) < _READ_BYTES else None
    except RpcError:
        blocks = None
    match blocks:
        case [{"text": str(text)}, *_] if text.strip():
            return _without_values(text, arguments)
    return "a result with isError"


def _without_values(text: str, arguments: Raw | None) -> str:
    """Any argument may be a password, and an error need not put it in quotes."""
    text, sent = text.strip()[:_READ_BYTES], bytes(memoryview(arguments or b"")[:_READ_BYTES])
    values = {
        json.loads(string.decode(errors="replace"), strict=False)
        for string, is_key in _JSON_STRING.findall(sent)
        if not is_key
    }
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, "…") if len(value) >= SHORTEST_SECRET else text
    line = text[: 4 * ERROR_CHARACTERS].partition("\n")[0]
    return clip(blank_unprintable(_VALUES.sub("…", line)).strip(), ERROR_CHARACTERS)


def blank_unprintable(text: str) -> str:
    return text if text.isprintable() else "".join(it if it.isprintable() else " " for it in text)


def listing(names: Sequence[str], most: int = 3) -> str:
    """The names in a phrase, such as "a, b and 4 more"."""
    shown = [*names[: most - 1], f"{len(names) - most + 1} more"] if len(names) > most else names
    return " and ".join(filter(None, (", ".join(shown[:-1]), shown[-1])))


def ago(seconds: float) -> str:
    return "just now" if seconds < 60 else f"{duration(seconds)} ago"


def duration(seconds: float) -> str:
    units = (("day", 86400), ("hour", 3600), ("minute", 60))
    unit, size = next((pair for pair in units if seconds >= pair[1]), ("second", 1))
    return counted(max(0, int(seconds // size)), unit)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number:,} {noun}s"
