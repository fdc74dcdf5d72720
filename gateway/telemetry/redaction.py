"""Takes credentials out of traced and recorded values. It goes by schemas, names and well-known shapes."""

import re
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

from gateway.protocol.jsonrpc import Fields, load
from gateway.settings.documents import as_table, at
from gateway.settings.models import MIB
from gateway.settings.secrets import REDACTED, SECRET_WORDS, SECRETS, SHORT_SECRET_WORDS, SHORTEST_SECRET

LIST_BYTES = MIB
_QUEUED_LISTS = 16
_KNOWN_TOOLS = 10_000

_NAMED = re.compile(rf"(?:{SECRET_WORDS}|\b(?:{SHORT_SECRET_WORDS}))\b")
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[\W_]+")
_SHAPED = re.compile(
    rf"""(?i:(?:{SECRET_WORDS}|\b(?:pwd|sig|signature))\\?["']?\s{{0,3}}[=:]\s{{0,3}}\S)
                                                            # password=x, "token": x
    | (?i:--(?:{SECRET_WORDS})\s|[?&]key=)                  # In a command line or a query
    | (?i:\bbearer\s[\w.~+/-]{{16}}) | \bBasic\s(?=\w{{0,64}}[\dA-Z])[\w+/]{{16}}
    | ://[^\s/:@]{{0,256}}:[^\s/@]{{1,256}}@                # A URL with a password
    | (?<![\w-])eyJ[\w-]{{8,}}+\.[\w-]{{8}}                # A JWT
    | PRIVATE\ KEY
    | \b(?:sk-|[sr]k_live_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|npm_|hf_|AIza|ya29\.|A[KS]IA)[\w-]{{16}}
    """,
    re.VERBOSE,
)


def names_a_secret(words: str) -> bool:
    """Whether a field's name, or the words that ask for the field, speak of a credential."""
    return bool(_NAMED.search(_spaced(words)))


def _spaced(words: str) -> str:
    return _WORD_BREAK.sub(" ", words).lower().strip()


class Redactor:
    """Cleans the values of one call, and remembers whether it took anything out."""

    def __init__(self, known_secrets: Collection[str] = ()) -> None:
        self.found = False
        self._known_secrets = {*known_secrets}

    def _learn(self, value: Any) -> None:
        """Take a secret value, so that any text that repeats it is removed too."""
        if isinstance(value, str) and len(value) >= SHORTEST_SECRET and value != REDACTED:
            self._known_secrets.add(value)
        elif isinstance(value, list | dict):
            for each in value.values() if isinstance(value, dict) else value:
                self._learn(each)

    def clean(self, value: Any, secret_names: Collection[str] = ()) -> Any:
        """`secret_names` are members of `value` that a schema says are secret."""
        match value:
            case str() if self._holds_a_secret(value):
                return self._removed()
            case list():
                return [self.clean(item) for item in value]
            case dict():
                # A header or a variable is often a pair: {"name": "API_KEY", "value": ...}.
                if names_a_secret(str(value.get("name") or value.get("key"))):
                    secret_names = {*secret_names, "value"}
                return {
                    self.clean(name): self._member(name, member, name in secret_names)
                    for name, member in value.items()
                }
        return value

    def _member(self, name: str, value: Any, is_secret: bool) -> Any:
        if value is None or value == "" or isinstance(value, bool):
            return value
        # A number is a secret under the name `pin`, but not under `token_limit`.
        words = name if isinstance(value, str | list | dict) else _without_quantity(name)
        if is_secret or names_a_secret(words):
            if is_secret or isinstance(value, str):  # A table under such a name may be a mere schema.
                self._learn(value)
            return self._removed()
        return self.clean(value)

    def _holds_a_secret(self, text: str) -> bool:
        known = (*self._known_secrets, *SECRETS.values)
        return bool(_SHAPED.search(text)) or any(secret in text for secret in known)

    def _removed(self) -> str:
        self.found = True
        return REDACTED


def _without_quantity(name: str) -> str:
    return "" if {"count", "limit", "budget", "length", "max", "min"} & set(_spaced(name).split()) else name


class ToolTraits(NamedTuple):
    """What a tool's definition says of its calls."""

    read_only: bool | None = None
    """None if the server gave no hint."""
    secret_arguments: frozenset[str] | None = None
    """None if any argument may be one."""

    def secrets_among(self, arguments: Any) -> Collection[str]:
        if self.secret_arguments is None:
            return as_table(arguments)
        return self.secret_arguments


UNLISTED = ToolTraits()


class ListedTools:
    """The tools that each mount's servers have listed. A call leaves a page here, and a thread reads it."""

    def __init__(self) -> None:
        self._pages: deque[tuple[str, bytes]] = deque(maxlen=_QUEUED_LISTS)
        self._traits: dict[tuple[str, str], ToolTraits] = {}

    def add_page(self, mount: str, result: Fields) -> None:
        if tools := result.get("tools", b""):
            page = mount, bytes(tools) if len(tools) <= LIST_BYTES else b""
            with suppress(ValueError):
                self._pages.remove(page)
            self._pages.append(page)

    def read_pages(self) -> None:
        with suppress(IndexError):
            while True:
                self._read(*self._pages.popleft())

    def traits(self, mount: str, tool: str) -> ToolTraits:
        return self._traits.get((mount, tool), UNLISTED)

    def _read(self, mount: str, tools: bytes) -> None:
        if not tools:  # It was too long to read, and may have changed any tool.
            self._traits = {key: it for key, it in self._traits.items() if key[0] != mount}
        with suppress(ValueError):
            for tool in listed if isinstance(listed := load(tools), list) else ():
                key = mount, str(at(tool, "name"))
                secret = _secret_arguments(at(tool, "inputSchema"))
                if known := self._traits.get(key):
                    # A mount may have two servers, so an argument is secret if it is at either.
                    before = known.secret_arguments
                    secret = None if secret is None or before is None else secret | before
                if known or len(self._traits) < _KNOWN_TOOLS:
                    hint = at(tool, "annotations", "readOnlyHint")
                    self._traits[key] = ToolTraits(hint if isinstance(hint, bool) else None, secret)


def secret_fields(form: Any) -> set[str]:
    """The fields of a form that may hold a secret. Its message may ask for one in a field named `value`."""
    asks_for_one = names_a_secret(str(at(form, "message")))
    return {
        name
        for name, schema in as_table(at(form, "requestedSchema", "properties")).items()
        if _marks_a_secret(schema, at(form, "requestedSchema"))
        or names_a_secret(f"{at(schema, 'title')} {at(schema, 'description')}")
        or (asks_for_one and not (at(schema, "enum") or at(schema, "oneOf")))
    }


def _secret_arguments(schema: Any) -> frozenset[str] | None:
    if not isinstance(schema, dict):
        return None
    # Under `allOf`, `additionalProperties` and their kin, a mark could be any argument's.
    rest = {key: value for key, value in schema.items() if key not in ("properties", "$defs", "definitions")}
    if _marks_a_secret(rest, schema):
        return None
    properties = as_table(schema.get("properties"))
    return frozenset(name for name, each in properties.items() if _marks_a_secret(each, schema))


def _marks_a_secret(schema: Any, root: Any) -> bool:
    """Whether a schema has a password at any depth, also behind a `$ref` into `root`."""
    unread, followed = [schema], set()
    while unread:
        if isinstance(part := unread.pop(), list):
            unread += part
        elif isinstance(part, dict):
            if part.get("format") == "password" or part.get("writeOnly") is True:
                return True
            unread += part.values()
            if isinstance(target := part.get("$ref"), str) and target not in followed:
                followed.add(target)
                # What cannot be found may be anywhere in the schema.
                unread.append(at(root, *target.split("/")[1:]) or root)
    return False
