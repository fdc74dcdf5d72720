"""LEGACY: how a tool wants its roots, read from the argument's schema and the settings."""

import re
from typing import Any

from msgspec import Raw, Struct

from adapters.legacy.reshape.payloads import members
from adapters.legacy.reshape.schemas import properties_of
from adapters.legacy.settings import RootArgument
from gateway.protocol.jsonrpc import NULL, load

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
