"""Reads the TOML and JSON that people type, and looks into values whose shape nothing has checked."""

import io
import json
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from gateway.settings.models import MIB, CannotRun

Table = dict[str, Any]

FILE_BYTES = 64 * MIB
# json5 reads about 150,000 characters a second. Plain JSON, such as a large ~/.claude.json, never reaches it.
COMMENTED_CHARACTERS = 500_000
BACKSLASH_HINT = "Write each backslash of a Windows path twice, or use /"

_COMMENT_OR_STRING = re.compile(r"""//[^\n]*|/\*.*?(?:\*/|\Z)|(["'])(?:\\.|(?!\1)[^\\\n])*\1?""", re.DOTALL)
_ESCAPE = re.compile(r"""\\(?:["'\\/bfnrt]|u[0-9a-fA-F]{4}|(?P<unknown>.))""", re.DOTALL)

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


def at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = as_table(value).get(key)
    return value


def as_table(value: Any) -> Table:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def merge(below: Table, above: Table) -> Table:
    merged = dict(below)
    for key, value in above.items():
        both = isinstance(value, dict) and isinstance(below.get(key), dict)
        merged[key] = merge(below[key], value) if both else value
    return merged


def read_text(file: Path, called: str) -> str:
    try:
        with file.open("rb") as stream:
            data = stream.read(FILE_BYTES + 1)
        if len(data) > FILE_BYTES:
            raise CannotRun(f"Cannot read {called}: it is larger than {FILE_BYTES // MIB} MiB")
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except OSError as problem:
        raise CannotRun(f"Cannot read {called}: {problem.strerror}") from None
    except UnicodeError:
        raise CannotRun(f"Cannot read {called}: save it as UTF-8") from None


def read_env_file(file: Path, called: str) -> dict[str, str]:
    from dotenv import dotenv_values

    found = dotenv_values(stream=io.StringIO(read_text(file, called)), interpolate=False)
    return {name: value for name, value in found.items() if value is not None}


def is_toml(file: Path) -> bool:
    return ".toml" in map(str.lower, file.suffixes)


def read_document(file: Path) -> tuple[Any, list[str]]:
    """The file's value, and the keys that one object holds twice. As in the clients, the last one counts."""
    text = read_text(file, str(file))
    if not text.strip():
        # As an editor leaves it while saving. Taken for no servers, it would make a reload remove them all.
        raise CannotRun(f"{file} is empty")
    if text.lstrip().startswith("```"):
        raise CannotRun(f"Cannot read {file}: remove the ``` lines of the Markdown code block")
    repeated: dict[str, None] = {}

    def build_object(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        built = dict(pairs := list(pairs))
        if len(built) < len(pairs):
            repeated.update({key: None for key, n in Counter(key for key, _ in pairs).items() if n > 1})
        return built

    try:
        if is_toml(file):
            return _parse_newer_toml(text, file), []
        return _parse_json(text, build_object), list(repeated)
    except json.JSONDecodeError as problem:
        place = f"line {problem.lineno}, column {problem.colno}"
        raise CannotRun(f"{file} is not valid JSON at {place}. {problem.msg}.") from None
    except (RecursionError, ValueError):
        raise CannotRun(f"Cannot read {file}: it is nested too deeply, or a number is too long") from None


def _parse_newer_toml(text: str, file: Path) -> Table:
    """Codex reads TOML 1.1, whose inline tables may span lines. tomllib does not."""
    from tomlkit import exceptions, parse

    if len(text) > COMMENTED_CHARACTERS:
        raise CannotRun(f"Cannot read {file}: it has more than {COMMENTED_CHARACTERS:,} characters")
    try:
        return parse(text).unwrap()
    except (exceptions.InvalidCharInStringError, exceptions.InvalidUnicodeValueError) as problem:
        raise CannotRun(f"{file} is not valid TOML at line {problem.line}. {BACKSLASH_HINT}.") from None
    except exceptions.TOMLKitError as problem:
        raise CannotRun(f"{file} is not valid TOML: {problem}") from None


def _parse_json(text: str, build_object: Callable[[Iterable[tuple[str, Any]]], Any]) -> Any:
    try:
        return json.loads(text, object_pairs_hook=build_object)
    except json.JSONDecodeError as problem:
        if len(text) > COMMENTED_CHARACTERS:
            hint = f"Over {COMMENTED_CHARACTERS:,} characters, a file cannot have comments or trailing commas"
            raise json.JSONDecodeError(hint, text, problem.pos) from None

    import json5

    _refuse_unknown_escapes(text)
    value, mistake, position = json5.parse(text, object_pairs_hook=build_object)
    if mistake:
        raise json.JSONDecodeError("Check the commas, quotes and brackets there", text, position)
    # json5 leaves an escaped surrogate pair as two characters; json joins them.
    return json.loads(json.dumps(value))


def _refuse_unknown_escapes(text: str) -> None:
    r"""JSON5 would silently read "C:\Users\me" as "C:Usersme"."""
    for string in (token for token in _COMMENT_OR_STRING.finditer(text) if token[1]):
        for escape in _ESCAPE.finditer(text, *string.span()):
            if escape["unknown"]:
                raise json.JSONDecodeError(BACKSLASH_HINT, text, escape.start())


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
