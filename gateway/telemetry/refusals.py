"""The log of requests that never became calls."""

import logging
import re
from collections.abc import Mapping

from gateway.protocol.faults import Cause
from gateway.protocol.headers import METHOD_HEADER, NAME_HEADER
from gateway.telemetry.logs import NAME_CHARACTERS, word
from gateway.telemetry.report import RefusalReport

log = logging.getLogger("eragate")

_KEY_IN_PATH = re.compile(r"[\w%-]{24,}")


def http_refusal(
    cause: Cause | None, status: int, method: str, path: str, headers: Mapping[str, str], peer: str | None
) -> RefusalReport:
    """The report on a refused HTTP request. Its URL may hold a key, so queries and long words are cut."""
    path = path.partition("?")[0]
    mount = path.removesuffix("/").rpartition("/")[0][1:]
    request = f"{method} {_KEY_IN_PATH.sub('...', path)}"[:NAME_CHARACTERS]
    tool = headers.get(NAME_HEADER) if headers.get(METHOD_HEADER) == "tools/call" else None
    return RefusalReport(cause, request, headers.get("User-Agent", ""), mount, status, peer, tool=tool)


def log_refusal(report: RefusalReport) -> None:
    level = logging.WARNING if report.status >= 500 else logging.INFO
    status = f" with {report.status}" if report.status else ""
    sender = report.peer or "a client"
    if report.client:
        sender += f" ({report.client[:NAME_CHARACTERS]!a})"
    cause = f"{report.cause} (error id {report.id})"
    known = {
        "mount": _KEY_IN_PATH.sub("...", report.mount),
        "tool": report.tool,
        "principal": report.principal,
    }
    details = "".join(f" {name}={word(value)}" for name, value in known.items() if value)
    # A verified user could fill the log with calls just as well, so theirs are not summed up.
    extra = {"refusal": None if report.principal else cause}
    log.log(level, "Refused %s from %s%s: %s%s", report.request, sender, status, cause, details, extra=extra)
