"""Where two answers differ in meaning.

A path starts at the result: `$.content[0].text`. An error is at `$.error`, and the questions asked on the
way are at `$.questions`. Catalogues are indexed by name (`$.tools.search`), and JSON inside a text block
is opened (`$.content[0].text.total`).
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, Literal

from msgspec import UNSET, Struct
from msgspec.structs import replace

from gateway.compare import paths
from gateway.compare.compatibility import effects
from gateway.compare.documents import INDEXED_BY, SCHEMAS, Object, drop_incidentals
from gateway.compare.paths import Path
from gateway.protocol.envelope import LIST_KEYS, MODERN_VERSION
from gateway.protocol.errors import METHOD_NOT_FOUND
from gateway.protocol.jsonrpc import Response, encode, load
from gateway.telemetry.causes import ID_IN_JSON

Kind = Literal["value", "type", "missing", "added", "outcome"]
"""`missing`: only A has it. `added`: only B has it. `outcome`: one is a result and the other a failure."""

Question = dict[str, Any]
"""A server's request to the client: a `method` and its `params`."""

Level = Callable[[str, tuple[Object, Object], tuple[str, str]], None]
"""Given a method, two documents and their versions, cuts both down to what the older version can say."""


class Difference(Struct, frozen=True):
    """One place where the answers of A and B differ, with both values."""

    path: str
    kind: Kind
    a: Any
    b: Any
    """Plain JSON values, with `Decimal` for fractions. None on the side that lacks the path."""
    expected: bool = False
    """Whether the two protocol versions mandate this difference."""
    also_at: tuple[str, ...] = ()
    """The paths at which the result's text repeats this difference."""
    breaking: bool = False
    reason: str = ""
    """Whether a client that was written for A may notice, and why. Expected differences have neither."""


def differences(
    method: str,
    a: Response,
    b: Response,
    ignore: Collection[str] = (),
    versions: tuple[str, str] = (MODERN_VERSION, MODERN_VERSION),
    questions: tuple[Sequence[Question], Sequence[Question]] = ((), ()),
    level: Level | None = None,
) -> list[Difference]:
    """The real differences, then the expected ones. `ignore` holds patterns that `paths.parse` accepts."""
    patterns = [paths.parse(text) for text in ignore]

    def compare(levelled: bool) -> dict[Path, Difference]:
        documents = document_of(a, questions[0]), document_of(b, questions[1])
        _read_unoffered_as_empty(method, documents)
        if levelled:
            for document in documents:
                drop_incidentals(method, document)
            if all(document.get("ttlMs") for document in documents):
                documents[0]["ttlMs"] = documents[1]["ttlMs"]  # A cache on the way counts `ttlMs` down.
            if level:
                level(method, documents, versions)
        found = dict(_walk(*documents))
        if levelled:
            for path, effect in effects({path: it.kind for path, it in found.items()}, *documents).items():
                found[path] = replace(found[path], **effect._asdict())
        return {path: it for path, it in found.items() if not any(paths.covers(p, path) for p in patterns)}

    literal = compare(levelled=False)
    real = compare(levelled=True) if literal else {}
    mandated = [it for path, it in literal.items() if path not in real]
    return [*real.values(), *(Difference(it.path, it.kind, it.a, it.b, True) for it in mandated)]


def document_of(response: Response, questions: Sequence[Question]) -> dict[str, Any]:
    written = encode({"error": response.error} if response.error else response.result)
    document: dict[str, Any] = load(ID_IN_JSON.sub(b"", written))
    # Some SDKs write out default values that others leave out.
    for name, default in (("isError", False), ("nextCursor", None), ("_meta", None), ("_meta", {})):
        if document.get(name, UNSET) == default:
            del document[name]
    for question in load(encode(questions)):
        by_method = document.setdefault("questions", {})
        by_method.setdefault(question["method"], []).append(question.get("params") or {})
    return document


def _read_unoffered_as_empty(method: str, documents: Sequence[dict[str, Any]]) -> None:
    """A server without a capability refuses its method, where another answers with an empty list."""
    key = "completion" if method == "completion/complete" else LIST_KEYS.get(method)
    if key is None or not any(map(_is_unoffered, documents)):
        return
    for document in documents:
        if _is_unoffered(document) or key in document:
            # A refusal has no cache hints or totals to compare, so only the items are left.
            items = document.get(key, [])
            document.clear()
            document[key] = {"values": _values(items)} if key == "completion" else items


def _is_unoffered(document: dict[str, Any]) -> bool:
    return isinstance(error := document.get("error"), dict) and error.get("code") == METHOD_NOT_FOUND


def _values(completion: Any) -> Any:
    return completion.get("values") if isinstance(completion, dict) else completion


def _failed(document: dict[str, Any]) -> tuple[bool, bool]:
    return "error" in document, document.get("isError") is True


def _walk(first: dict[str, Any], second: dict[str, Any]) -> Iterator[tuple[Path, Difference]]:
    first, second = dict(first), dict(second)
    pending: list[tuple[Path, Any, Any]] = [
        (("questions",), first.pop("questions", {}), second.pop("questions", {}))
    ]
    if _failed(first) != _failed(second):
        yield (), Difference("$", "outcome", first, second)
    else:
        pending.append(((), first, second))
    while pending:
        path, a, b = pending.pop()
        a, b = _comparable(path, a, b)
        if isinstance(a, dict) and isinstance(b, dict):
            pending += [((*path, key), a.get(key, UNSET), b.get(key, UNSET)) for key in reversed(a | b)]
        elif isinstance(a, list) and isinstance(b, list):
            pending.append((path, dict(enumerate(a)), dict(enumerate(b))))
        elif b is UNSET:
            yield path, Difference(paths.write(path), "missing", a, None)
        elif a is UNSET:
            yield path, Difference(paths.write(path), "added", None, b)
        elif _json_type(a) is not _json_type(b):
            yield path, Difference(paths.write(path), "type", a, b)
        elif a != b:
            yield path, Difference(paths.write(path), "value", a, b)


def _json_type(value: object) -> type:
    return Decimal if type(value) is int else type(value)


def _comparable(path: Path, a: Any, b: Any) -> tuple[Any, Any]:
    """Two values in the form in which order and spelling do not count."""
    key = path[-1] if path else None
    if key == "text" and isinstance(a, str) and isinstance(b, str) and a != b:
        inner = json_in(a), json_in(b)
        return (a, b) if None in inner else inner
    if len(path) == 2 and path[0] == "questions":
        return [] if a is UNSET else a, [] if b is UNSET else b
    if key in SCHEMAS or (path[-2:-1] == ("properties",) and not SCHEMAS.isdisjoint(path)):
        return _untitled(a, str(key)), _untitled(b, str(key))
    is_optional_table = (key == "properties" and not SCHEMAS.isdisjoint(path)) or (
        key in ("annotations", "_meta") and len(path) == 3 and path[0] in INDEXED_BY
    )
    if is_optional_table and [a, b] in ([UNSET, {}], [{}, UNSET]):
        return {}, {}
    if key == "required" and not SCHEMAS.isdisjoint(path):
        indexes = _index(a, None), _index(b, None)
    elif len(path) == 1 and key in INDEXED_BY:
        indexes = _index(a, INDEXED_BY[key]), _index(b, INDEXED_BY[key])
    elif len(path) == 3 and path[0] == "prompts" and key == "arguments":
        indexes = _index(a, "name"), _index(b, "name")
    else:
        return a, b
    return (a, b) if None in indexes else indexes


def json_in(text: Any) -> Object | list[Any] | None:
    """The object or array that a text spells, if any."""
    with suppress(ValueError, ArithmeticError, RecursionError):
        if isinstance(text, str) and isinstance(value := load(text.encode()), dict | list):
            return value
    return None


def _untitled(schema: Any, key: str) -> Any:
    """The schema without a title that pydantic made from a class name or a key. SDK 2.x omits those."""
    match schema:
        case {"title": str(title), **rest} if (
            key in SCHEMAS or title == key.title().replace("_", " ").strip()
        ):
            return rest
    return schema


def _index(items: Any, by: str | None) -> dict[str, Any] | None:
    """A list's items by name, or None unless every item has a name of its own."""
    if items is UNSET:
        return {}
    if not isinstance(items, list):
        return None
    names = [item.get(by) if isinstance(item, dict) else item for item in items]
    index = {name: item for name, item in zip(names, items, strict=True) if isinstance(name, str)}
    return index if len(index) == len(items) else None
