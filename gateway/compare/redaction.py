"""Takes what looks like a credential out of recorded values. It goes by names and well-known shapes."""

import re
from collections.abc import Collection
from typing import Any

from gateway.settings.secrets import REDACTED, SECRETS, SHORTEST_SECRET

_NAME = (
    r"pass(?:word|wd|phrase|code)s?|secrets?|token|credentials?|authorization|cookies?"
    r"|(?:api|access|private|signing|encryption|license|account|ssh)[ _-]?keys?"
)
_SHORT_NAME = (
    r"pass|pwd|pin|t?otp|cv[cv]|jwt|auth|bearer|dsn|(?:mfa|2fa|verification|security) code|card number"
)
_NAMED = re.compile(rf"(?:{_NAME}|\b(?:{_SHORT_NAME}))\b")
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[\W_]+")
_SHAPED = re.compile(
    rf"""(?i:(?:{_NAME}|\b(?:pwd|sig|signature))\\?["']?\s{{0,3}}[=:]\s{{0,3}}\S)  # password=x, "token": x
    | (?i:--(?:{_NAME})\s|[?&]key=)                         # In a command line or a query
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
