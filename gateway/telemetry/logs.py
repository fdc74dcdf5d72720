"""The log: one line an event on stderr, as text or JSON. See docs/observability.md."""

import json
import logging
import sys
import time
from contextlib import suppress
from operator import attrgetter

from gateway.settings.models import Log
from gateway.settings.secrets import SECRETS
from gateway.telemetry.report import BatchObserver, CallReport
from gateway.telemetry.stderr import WHOLE_WRITE_BYTES, unblock_stderr

NAME_CHARACTERS = 80
CAUSE_CHARACTERS = 400
MESSAGE_CHARACTERS = 2000
REMEMBERED_CALLS = 4096
CUT = "..."

_kind_of = attrgetter(
    "method", "tool", "outcome", "upstream", "principal", "client", "mount", "asked", "cause", "capabilities"
)


def configure_logging(settings: Log) -> None:
    unblock_stderr()
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if settings.format == "json" else _TextFormatter())
    level = logging.getLevelNamesMapping()[settings.level.upper()]
    # Libraries log only warnings and worse, since their lower levels hold headers and payloads.
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
    logging.getLogger("eragate").setLevel(level)
    logging.captureWarnings(True)


def call_logger(settings: Log) -> BatchObserver:
    """An observer that logs one line for each call. It bypasses `logging`, which costs several times more."""
    as_json = settings.format == "json"
    start, person_label = ('{"time":"', ',"person_ms":') if as_json else ("", " person_ms=")
    logs_all, logs_failed = settings.level in ("debug", "info"), settings.level != "error"
    # For each kind of call seen so far, the text of its line before and after the durations.
    seen: dict[object, tuple[str, str]] = {}

    def learn(report: CallReport) -> tuple[str, str]:
        level = "warning" if report.outcome == "failed" else "info"
        parts = _json_parts(report, level) if as_json else _text_parts(report, level)
        if len(seen) >= REMEMBERED_CALLS:
            seen.clear()
        if CUT not in parts[0] + parts[1]:  # A line with a shortened name is not cached: its key is long.
            seen[_kind_of(report)] = parts
        return parts

    def observe(*reports: CallReport) -> None:
        opening, lines = start + _timestamp(time.time()), []
        for report in reports:
            if logs_all or (logs_failed and report.outcome == "failed"):
                before, after = seen.get(_kind_of(report)) or learn(report)
                if report.person_seconds:
                    after = f"{person_label}{report.person_seconds * 1000:.0f}{after}"
                lines.append(f"{opening}{before}{report.server_seconds * 1000:.1f}{after}")
        with suppress(OSError):  # A full disk or a closed pipe must not fail the call.
            step = max(WHOLE_WRITE_BYTES // max(map(len, lines), default=1), 1)
            for first in range(0, len(lines), step):
                sys.stderr.write("".join(lines[first : first + step]))

    return observe


def _text_parts(report: CallReport, level: str) -> tuple[str, str]:
    client = report.client
    tool = "" if report.tool is None else f" tool={_word(report.tool)}"
    principal = "" if report.principal is None else f" principal={_word(report.principal)}"
    mount = f" mount={report.mount}" if report.mount else ""
    ending = ""
    if report.capabilities is not None:
        ending = f" capabilities={_word(','.join(report.capabilities), CAUSE_CHARACTERS)}"
    if report.cause:
        ending += f" cause={_word(report.cause, CAUSE_CHARACTERS)}"
    return (
        f" {level:7} {_word(report.method)} {report.outcome}{tool}{' asked=true' * report.asked} server_ms=",
        f"{mount} upstream={_word(report.upstream)}{principal}"
        f" client={_word(client.name)}/{_word(client.version)}"
        f" protocol={_word(client.protocol)} transport={client.transport}{ending}\n",
    )


def _json_parts(report: CallReport, level: str) -> tuple[str, str]:
    client = report.client
    asked = '"asked":true,' * report.asked
    mount = f',"mount":{_string(report.mount)}' if report.mount else ""
    ending = ""
    if report.capabilities is not None:
        ending = f',"capabilities":{_string(",".join(report.capabilities), CAUSE_CHARACTERS)}'
    if report.cause:
        ending += f',"cause":{_string(report.cause, CAUSE_CHARACTERS)}'
    return (
        f'","level":"{level}","message":"call","method":{_string(report.method)},'
        f'"outcome":"{report.outcome}","tool":{_string(report.tool)},{asked}"server_ms":',
        f'{mount},"upstream":{_string(report.upstream)},"principal":{_string(report.principal)},'
        f'"client":{_string(client.name)},"client_version":{_string(client.version)},"era":"{client.era}",'
        f'"protocol":{_string(client.protocol)},"transport":"{client.transport}"{ending}}}\n',
    )


def _string(name: str | None, limit: int = NAME_CHARACTERS) -> str:
    return json.dumps(name and _shorten(name, limit))


def _word(name: str, limit: int = NAME_CHARACTERS) -> str:
    """A name as it is if it cannot be taken for another field, else in quotes."""
    name = _shorten(name, limit)
    if name and name.isprintable() and not set(name) & set(' ="\\'):
        return name
    return _printable(json.dumps(name, ensure_ascii=False))


def _shorten(text: str, limit: int) -> str:
    text = SECRETS.scrub(text)  # Before the cut, which could leave half of a secret.
    return text if len(text) <= limit else text[:limit] + CUT


def _printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _timestamp(now: float) -> str:
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(now))}.{int(now % 1 * 1000):03}Z"


class _TextFormatter(logging.Formatter):
    """Formats a log record as one line of text, with any traceback indented below it."""

    def format(self, record: logging.LogRecord) -> str:
        source = "" if record.name == "eragate" else f"{record.name}: "
        lines = [f"{_timestamp(record.created)} {record.levelname.lower():7} {source}{record.getMessage()}"]
        if record.exc_info:
            lines += self.formatException(record.exc_info).split("\n")
        return "\n    ".join(_printable(_shorten(line, MESSAGE_CHARACTERS)) for line in lines)


class _JsonFormatter(logging.Formatter):
    """Formats a log record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": _timestamp(record.created),
            "level": record.levelname.lower(),
            "message": _shorten(record.getMessage(), MESSAGE_CHARACTERS),
            "logger": record.name,
        }
        if record.exc_info:
            lines = self.formatException(record.exc_info).split("\n")
            entry["exception"] = "\n".join(_shorten(line, MESSAGE_CHARACTERS) for line in lines)
        return json.dumps(entry, separators=(",", ":"))
