"""LEGACY roots as explicit arguments. A root is a hint: it may fill an argument, and never grants access."""

import logging
import re
import unicodedata
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import quote, unquote

from msgspec import Raw, Struct

from adapters.legacy.reshape.payloads import UNREADABLE, malformed, members, reshape_each
from adapters.legacy.reshape.schemas import properties_of
from adapters.legacy.settings import RootArgument, Roots
from gateway.protocol.jsonrpc import NULL, Fields, field, load, raw
from gateway.settings.models import CannotRun

log = logging.getLogger("eragate")

_PATH_FORMATS = ("path", "file-path", "directory-path")
"""As pydantic writes `Path`, `FilePath` and `DirectoryPath`."""
_URI_FORMATS = ("uri", "uri-reference", "iri", "iri-reference", "url")
_PATH_WORDS = frozenset(
    {"path", "paths", "dir", "dirs", "directory", "directories", "folder", "folders", "cwd"}
)
_URI_WORDS = frozenset({"uri", "uris", "url", "urls"})
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?:s\b|(?![a-z]))")
_MOST_ALTERNATIVES = 16
"""How many references and alternatives are followed. A schema may refer to itself."""


Segments = tuple[str, ...]

_DRIVE = re.compile(r"[A-Za-z]:")
_WINDOWS_PATH = re.compile(r"/*[A-Za-z](?::|%3[Aa])(?:[/\\]|$)")
_FILE_URI = re.compile(r"file:(?://(?:localhost)?(?=/|[a-z](?::|%3a))|(?=/[^/]|/$))(.*)", re.I | re.S)
_UNSAFE = re.compile(r"[/\\\x00-\x1f\x7f]")


class ScopeArgument(Struct, frozen=True):
    """A tool's argument that roots fill."""

    name: str
    as_path: bool
    as_array: bool
    likely_form: str | None
    """The other `form`, if the schema suggests that the tool wants that one."""


def declared_argument(rule: RootArgument, input_schema: Raw) -> ScopeArgument | None:
    """None unless the tool declares the rule's argument as a string or as an array of strings."""
    declared = load(properties_of(input_schema).get(rule.argument, NULL))
    strings = _of_type("string", declared, input_schema)
    if as_array := not strings:
        arrays = _of_type("array", declared, input_schema)
        strings = [item for array in arrays for item in _of_type("string", array.get("items"), input_schema)]
    if not strings:
        return None
    format = strings[0].get("format")
    stated = "path" if format in _PATH_FORMATS else "uri" if format in _URI_FORMATS else None
    form = rule.form or stated or "uri"
    likely = stated or rule.form or _suggested(rule.argument) or _suggested(str(declared.get("description")))
    return ScopeArgument(rule.argument, form == "path", as_array, None if likely == form else likely)


def _of_type(kind: str, schema: object, root: Raw) -> list[dict[str, Any]]:
    """The alternatives of a schema that have that type."""
    found, pending = [], [schema]
    for _ in range(_MOST_ALTERNATIVES):
        if pending and isinstance(each := pending.pop(0), dict):
            types = each.get("type")
            if types == kind or (isinstance(types, list) and kind in types):
                found.append(each)
            for keyword in ("anyOf", "oneOf"):
                pending += each[keyword] if isinstance(each.get(keyword), list) else []
            match str(each.get("$ref")).split("/"):
                case ["#", "$defs" | "definitions" as group, name]:
                    definitions = load(members(root).get(group, NULL))
                    pending += [definitions.get(name)] if isinstance(definitions, dict) else []
    return found


def _suggested(text: str) -> str | None:
    words = {word.lower() for word in _WORD.findall(text)}
    return "uri" if words & _URI_WORDS or "file:" in text else "path" if words & _PATH_WORDS else None


class Root(Struct, omit_defaults=True, frozen=True):
    """A folder that a client offers to a server, as a file URI."""

    uri: str
    name: str | None = None


class RootsPolicy:
    """Applies the `[roots]` settings: which roots a server may see, and which arguments they fill."""

    def __init__(self, settings: Roots) -> None:
        self._rules = settings.arguments
        pairs = [(_configured("map", old), _configured("map", new)) for old, new in settings.map.items()]
        self._map = sorted(pairs, key=lambda pair: -len(pair[0]))
        self._allow = [()] if settings.allow is None else [_configured("allow", a) for a in settings.allow]
        fallback = (Root(_uri(_configured("fallback", uri))) for uri in settings.fallback)
        self.fallback = list(dict.fromkeys(fallback))

    def admit(self, answer: Fields) -> list[Root]:
        """The roots of a `roots/list` answer that a server may see, as it should see them."""
        admitted: dict[str, Root] = {}
        for root in listed_roots(answer):
            try:
                path = self._mapped(_segments(root.uri))
            except ValueError as problem:
                log.info("A client's root was left out: %s", problem)
                continue
            if any(_is_below(path, allowed) for allowed in self._allow):
                admitted.setdefault(_uri(path), Root(_uri(path), root.name))
            else:
                log.info("A client's root was left out: it is outside roots.allow")
        return list(admitted.values())

    def covers(self, tool_name: str) -> bool:
        return bool(self._rules and self._rules_for(tool_name))

    def argument_for(self, tool_name: str, definition: Fields) -> ScopeArgument | None:
        """The argument to fill: the first configured one that the tool declares as one or more strings."""
        try:
            schema = definition.get("inputSchema", NULL)
            return next(
                filter(None, (declared_argument(r, schema) for r in self._rules_for(tool_name))), None
            )
        except UNREADABLE as problem:
            raise malformed("inputSchema", problem) from None

    def show_optional(self, tools_result: Fields, spared: Collection[str] = ()) -> Fields:
        if not self._rules:
            return tools_result
        shown = dict(tools_result)
        try:
            reshape_each(
                shown,
                "tools",
                lambda it: it if field(it, "name", str) in spared else self._with_optional_argument(it),
            )
        except UNREADABLE as problem:
            raise malformed("tools/list result", problem) from None
        return shown

    def _rules_for(self, tool_name: str) -> list[RootArgument]:
        return [rule for rule in self._rules if any(fnmatchcase(tool_name, glob) for glob in rule.tools)]

    def _mapped(self, path: Segments) -> Segments:
        return next((new + path[len(old) :] for old, new in self._map if _is_below(path, old)), path)

    def _with_optional_argument(self, tool: Fields) -> Fields:
        name = field(tool, "name", str) or ""
        if not self.covers(name) or (argument := self.argument_for(name, tool)) is None:
            return tool
        schema = members(tool["inputSchema"])
        required = field(schema, "required", list[str]) or []
        if argument.name not in required:
            return tool
        return {
            **tool,
            "inputSchema": raw({**schema, "required": [n for n in required if n != argument.name]}),
        }


def local_path(uri: str) -> str | None:
    """An admitted root as a path. None if that is not UTF-8, which JSON cannot carry."""
    try:
        path = unquote(uri.removeprefix("file://"), errors="strict")
    except UnicodeDecodeError:
        return None
    if not _WINDOWS_PATH.match(path):
        return path
    drive, _, rest = path[1:].partition("/")
    return f"{drive}/{rest}"


def choice_form(argument: str, roots: list[Root]) -> Raw:
    """An `inputRequests` entry that asks which root to use. The answer is in the field `root`."""
    choice = {
        "type": "string",
        "title": argument,
        "enum": [root.uri for root in roots],
        "enumNames": [f"{root.name} ({root.uri})" if root.name else root.uri for root in roots],
    }
    params = {
        "mode": "form",
        "message": f"Which folder should be used as {argument}?",
        "requestedSchema": {"type": "object", "properties": {"root": choice}, "required": ["root"]},
    }
    return raw({"method": "elicitation/create", "params": params})


def listed_roots(answer: Fields) -> list[Root]:
    """The roots in an answer. A malformed entry is skipped, so that the client keeps its other roots."""
    try:
        entries = load(answer.get("roots", NULL))
    except UNREADABLE:
        return []
    return [
        Root(entry["uri"], entry["name"] if isinstance(entry.get("name"), str) else None)
        for entry in (entries if isinstance(entries, list) else ())
        if isinstance(entry, dict) and isinstance(entry.get("uri"), str)
    ]


def _segments(location: str) -> Segments:
    """The decoded path of a local file URI (RFC 8089), or of the bare path that some clients send."""
    if uri := _FILE_URI.fullmatch(location):
        path = uri[1]
        if "?" in path or "#" in path:
            raise ValueError("it has a query or a fragment")
    elif _WINDOWS_PATH.match(location) or re.match("/(?!/)", location):
        path = location
    else:
        raise ValueError("it is not a local file URI, such as file:///work/notes")
    on_drive = bool(_WINDOWS_PATH.match(path))
    if on_drive:
        path = path.replace("\\", "/")
    elif path.startswith("//"):
        raise ValueError("it names another host")
    segments: list[str] = []
    for part in path.split("/"):
        segment = unquote(part, errors="surrogateescape") if uri else part
        if _UNSAFE.search(segment):
            raise ValueError("it has an encoded separator, a backslash or a control character")
        if segment == "..":
            del segments[max(len(segments) - 1, on_drive) :]
        elif segment not in ("", "."):
            segments.append(segment)
    if on_drive:
        segments[0] = segments[0].upper()
    return tuple(segments)


def _configured(key: str, location: str) -> Segments:
    try:
        return _segments(location)
    except ValueError as problem:
        raise CannotRun(f"roots.{key}: cannot use {location!r}: {problem}") from None


def _uri(path: Segments) -> str:
    return "file:///" + quote("/".join(path), safe="/!$&'()*+,;=:@", errors="surrogateescape")


def _is_below(path: Segments, prefix: Segments) -> bool:
    return _comparable(path[: len(prefix)]) == _comparable(prefix)


def _comparable(path: Segments) -> str:
    """A path in the form in which it is compared: macOS decomposes accents, and Windows ignores case."""
    text = unicodedata.normalize("NFC", "/".join(path))
    return text.lower() if path and _DRIVE.fullmatch(path[0]) else text
