"""The log of requests that never became calls."""

import logging
import re
from collections.abc import Mapping

from gateway.protocol.faults import Cause
from gateway.telemetry.logs import NAME_CHARACTERS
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
    return RefusalReport(cause, request, headers.get("User-Agent", ""), mount, status, peer)


def log_refusal(report: RefusalReport) -> None:
    level = logging.WARNING if report.status >= 500 else logging.INFO
    status = f" with {report.status}" if report.status else ""
    sender = report.peer or "a client"
    if report.client:
        sender += f" ({report.client[:NAME_CHARACTERS]!a})"
    cause = str(report.cause)
    log.log(
        level, "Refused %s from %s%s: %s", report.request, sender, status, cause, extra={"refusal": cause}
    )
