"""The secrets that this process knows of, to keep them from what it starts and from what it writes."""

import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from itertools import dropwhile, groupby, pairwise
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

REDACTED = "REDACTED"
SHORTEST_SECRET = 6
"""A shorter one would match ordinary text."""

_OUR_VARIABLE = re.compile(r"_?ERAGATE_", re.IGNORECASE)
_EVERYONES_VARIABLE = re.compile(
    r"\w*(?:PATH|_PROXY|_CA_CERTS|_CA_BUNDLE|DISPLAY)|(?:LC|XDG|SSL_CERT)_\w+|HOME|USER(?:NAME)?|LOGNAME"
    r"|HOSTNAME|LANG(?:UAGE)?|TZ|TERM|SHELL|COMSPEC|PATHEXT|BROWSER|XAUTHORITY|SSH_AUTH_SOCK"
    r"|DBUS_SESSION_BUS_ADDRESS|DOCKER_HOST",
    re.IGNORECASE,
)
SECRET_WORDS = (
    r"pass(?:word|wd|phrase|code)s?|secrets?|token|credentials?|authorization|cookies?"
    r"|(?:api|access|private|signing|encryption|license|account|ssh)[ _-]?keys?"
)
SHORT_SECRET_WORDS = (
    r"pass|pwd|pin|t?otp|cv[cv]|jwt|auth|bearer|dsn|(?:mfa|2fa|verification|security) code|card number"
)
"""These name a secret only as whole words: `spin` and `author` are none."""
# Among settings, unlike a tool's arguments, any `key` is likely to be a secret.
_SECRET_NAME = re.compile(
    rf"(?:{SECRET_WORDS}|key|pass|auth|(?<![a-z])(?:pat|{SHORT_SECRET_WORDS}))$", re.IGNORECASE
)
_RANDOM_WORD = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-]{20,}")
_URL = re.compile(
    r"://(?:[^\s/:@]*:(?P<password>[^\s/]+)@)?(?P<host>[^\s/?#]*)(?P<path>[^\s?#]*)\??(?P<query>[^\s#]*)"
)
_SCHEME = re.compile(r"^(?:bearer|basic|token|bot|api-?key) +", re.IGNORECASE)
_LAUNCHER = re.compile(r"python[\d.]*|py|node|npx|bunx?|uvx?|pipx")
_LEADING_WORDS = ("-m", "-u", "-y", "--yes", "run")
"""What may stand between a launcher and the script, module or package that it runs."""
_SCRIPT_OR_PACKAGE = re.compile(r"(?!-)[\w@./\\-]+")


class Secrets:
    """Variables that no child inherits, and values that are never written.

    Neither is forgotten at a reload: a removed server's token is still in the environment, and still valid.
    """

    def __init__(self) -> None:
        self._named: frozenset[str] = frozenset()
        """The variables that `*_env` keys name."""
        self._referenced: frozenset[str] = frozenset()
        """The variables that the entries of a servers file use."""
        self._lasting: frozenset[str] = frozenset()
        self._renewed: dict[object, tuple[str, str]] = {}
        self.values: tuple[str, ...] = ()
        """Each secret in each spelling, longest first. It is replaced whole, so any thread may read it."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickled in a worker, it adds to what that process knows."""
        return _learn, (self._named, self._referenced, self._lasting)

    def note_variable(self, name: str) -> str:
        """Take a variable that holds a secret, and give its name back."""
        self._named |= {_spelt(name)}
        self.note(os.environ.get(name, ""))
        return name

    def note_references(self, names: Iterable[str], url: str = "") -> None:
        """Take the variables that one entry uses. Any may be a secret, unless all programs need it."""
        host = found["host"] if (found := _URL.search(url)) else ""
        for name in names:
            value = os.environ.get(name, "")
            if value and not _EVERYONES_VARIABLE.fullmatch(name) and not _is_folder(value):
                self._referenced |= {_spelt(name)}
                if _URL.search(value) or value in host or os.path.exists(value):
                    self.note_written([(name, value)])
                else:
                    self.note(value)

    def note_written(self, pairs: Iterable[tuple[str, str]]) -> None:
        """Take settings by name, of which only some are secrets: those whose name or shape says so."""
        for name, value in pairs:
            if url := _URL.search(value):
                self.note(url["password"] or "", unquote(url["password"] or ""))
                self.note_written([*parse_qsl(url["query"]), *(("", it) for it in url["path"].split("/"))])
            elif (_SECRET_NAME.search(name) or _RANDOM_WORD.fullmatch(value)) and not os.path.exists(value):
                self.note(value)

    def note_arguments(self, command: Iterable[str]) -> None:
        """Take the secrets in `--key VALUE`, `--key=VALUE`, `KEY=VALUE` and `Key: VALUE`."""
        for before, word in pairwise(command):
            if named := re.fullmatch(r"([\w-]+)(?:=|: *(?!//))(.*)", word, re.DOTALL):
                self.note_written([(named[1], named[2])])
            if before.startswith("-") or "://" in word:
                self.note_written([] if word.startswith("-") else [(before, word)])

    def note(self, *values: str) -> None:
        if new := {each for value in values for each in _spellings(value)} - self._lasting:
            self._lasting |= new
            self._gather()

    def note_renewed(self, source: object, value: str) -> None:
        """Take a token that replaces an earlier one. Only the last two are kept, so that none pile up."""
        last, _ = self._renewed.get(source, ("", ""))
        if value != last:
            self._renewed[source] = value, last
            self._gather()

    def scrub(self, text: str) -> str:
        for value in self.values:
            text = text.replace(value, REDACTED)
        return text

    def inherited(self) -> dict[str, str]:
        """The environment for a process that we start."""
        withheld = self._named | self._referenced
        return {
            name: value
            for name, value in os.environ.items()
            if name not in withheld and not _OUR_VARIABLE.match(name)
        }

    def returned(self, names: Iterable[str]) -> dict[str, str]:
        """Those of an entry's own variables that are withheld only from other entries."""
        own = {*map(_spelt, names)} & (self._referenced - self._named)
        return {name: os.environ[name] for name in own & os.environ.keys() if not _OUR_VARIABLE.match(name)}

    def _gather(self) -> None:
        renewed = (each for pair in [*self._renewed.values()] for it in pair for each in _spellings(it))
        self.values = tuple(sorted(self._lasting.union(renewed), key=len, reverse=True))


SECRETS = Secrets()


def shown_command(command: Sequence[str], cwd: Path | None = None) -> str:
    """A command with only those arguments that are known to be no secret.

    Those are the names of files and folders, and what a launcher such as python or npx is to run.
    """

    def is_path(argument: str) -> bool:
        return bool(argument) and os.path.exists(os.path.join(cwd or "", argument))

    program, *arguments = command
    launched = _launched_words(program, arguments)
    words = [program, *launched]
    for are_paths, run in groupby(arguments[len(launched) :], is_path):
        words += run if are_paths else ["..."]
    return SECRETS.scrub(" ".join(words))


def _launched_words(program: str, arguments: list[str]) -> list[str]:
    """The first arguments of a launcher, up to and including what it runs."""
    if not _LAUNCHER.fullmatch(re.sub(r"\.(?:exe|cmd)$", "", Path(program).name.lower())):
        return []
    rest = list(dropwhile(_LEADING_WORDS.__contains__, arguments))
    if rest and _SCRIPT_OR_PACKAGE.fullmatch(rest[0]):
        del rest[0]
    return arguments[: len(arguments) - len(rest)]


def replace_privately(file: Path, draft: Path, content: bytes) -> None:
    """Write a file that only its owner can read. A kill at any moment leaves the old content or the new."""
    import tenacity

    draft.unlink(missing_ok=True)
    with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
    # Windows replaces no file while another process is reading it.
    tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(PermissionError),
        wait=tenacity.wait_fixed(0.02),
        stop=tenacity.stop_after_delay(2),
        reraise=True,
    )(os.replace, draft, file)


def _learn(named: frozenset[str], referenced: frozenset[str], values: frozenset[str]) -> Secrets:
    SECRETS._named |= named
    SECRETS._referenced |= referenced
    SECRETS._lasting |= values
    SECRETS._gather()
    return SECRETS


def _spellings(value: str) -> set[str]:
    """A secret as it may be quoted: without its scheme, line by line, and escaped for JSON or a URL."""
    lines = [_SCHEME.sub("", line.strip()) for line in value.splitlines()]
    return {
        spelling
        for line in lines
        if len(line) >= SHORTEST_SECRET
        for escaped in [json.dumps(line)[1:-1]]
        for spelling in (line, escaped, escaped.replace("/", r"\/"), quote(line, "", errors="replace"))
    }


def _is_folder(value: str) -> bool:
    return os.path.isabs(value) and os.path.isdir(value)


def _spelt(name: str) -> str:
    return name.upper() if sys.platform == "win32" else name  # Windows ignores the case of names.
