"""The log of requests that never became calls. Anyone can send those, so repeats are only counted."""

import asyncio
import logging
import re
from collections import Counter
from collections.abc import Mapping

from gateway.telemetry.logs import NAME_CHARACTERS
from gateway.telemetry.report import RefusalReport

log = logging.getLogger("eragate")

SUMMARY_SECONDS = 60
DISTINCT_CAUSES = 50
"""How many causes get a line of their own in one period. Others are counted together."""
_OTHERS = "various causes"
_KEY_IN_PATH = re.compile(r"[\w%-]{24,}")


def http_refusal(
    cause: str, status: int, method: str, path: str, headers: Mapping[str, str], peer: str | None
) -> RefusalReport:
    """The report on a refused HTTP request. Its URL may hold a key, so queries and long words are cut."""
    path = path.partition("?")[0]
    mount = path.removesuffix("/").rpartition("/")[0][1:]
    request = f"{method} {_KEY_IN_PATH.sub('...', path)}"[:NAME_CHARACTERS]
    return RefusalReport(cause, request, headers.get("User-Agent", ""), mount, status, peer)


class RefusalLog:
    """Logs the first refusal of each cause at once, and its repeats as one line at the end of the period."""

    def __init__(self) -> None:
        self._repeats = Counter[tuple[int, str]]()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, report: RefusalReport) -> None:
        level = logging.WARNING if report.status >= 500 else logging.INFO
        key = level, report.cause
        if key in self._repeats:
            self._repeats[key] += 1
        elif len(self._repeats) >= DISTINCT_CAUSES:
            self._repeats[level, _OTHERS] += 1
        else:
            self._repeats[key] = 0
            status = f" with {report.status}" if report.status else ""
            sender = report.peer or "a client"
            if report.client:
                sender += f" ({report.client[:NAME_CHARACTERS]!a})"
            log.log(level, "Refused %s from %s%s: %s", report.request, sender, status, report.cause)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(SUMMARY_SECONDS, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        for (level, cause), repeats in self._repeats.items():
            if repeats:
                log.log(level, "Refused %d more within %d s: %s", repeats, SUMMARY_SECONDS, cause)
        self._repeats, self._timer = Counter(), None
