"""Where a server is, in words that tell it from the others and hold none of its secrets."""

import os
import re
from itertools import dropwhile, groupby
from pathlib import Path

from gateway.settings.models import UpstreamSettings
from gateway.settings.secrets import SECRETS

_HIDDEN = "..."
_LAUNCHER = re.compile(r"python[\d.]*|py|node|npx|bunx?|uvx?|pipx")
_LEADING_WORDS = ("-m", "-u", "-y", "--yes", "run")
"""What may stand between a launcher and the script, module or package that it runs."""
_SCRIPT_OR_PACKAGE = re.compile(r"(?!-)[\w@./\\-]+")


def location_of(upstream: UpstreamSettings) -> str:
    """A URL without its query, or a command with only those arguments that are known to be no secret.

    Those are the names of files and folders, and what a launcher such as python or npx is to run.
    """
    if upstream.url:
        return SECRETS.scrub(upstream.url.partition("?")[0])
    program, *arguments = upstream.command
    launched = _launched_words(program, arguments)
    words = [program, *launched]
    for is_path, run in groupby(arguments[len(launched) :], lambda it: _is_path(it, upstream.cwd)):
        words += run if is_path else [_HIDDEN]
    return SECRETS.scrub(" ".join(words))


def _launched_words(program: str, arguments: list[str]) -> list[str]:
    """The first arguments of a launcher, up to and including what it runs."""
    if not _LAUNCHER.fullmatch(re.sub(r"\.(?:exe|cmd)$", "", Path(program).name.lower())):
        return []
    rest = list(dropwhile(_LEADING_WORDS.__contains__, arguments))
    if rest and _SCRIPT_OR_PACKAGE.fullmatch(rest[0]):
        del rest[0]
    return arguments[: len(arguments) - len(rest)]


def _is_path(argument: str, cwd: Path | None) -> bool:
    return bool(argument) and os.path.exists(os.path.join(cwd or "", argument))
