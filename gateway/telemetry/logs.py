"""The log: one line an event on stderr, as text or JSON. See docs/observability.md."""

import atexit
import json
import logging
import re
import time
from collections.abc import Callable
from itertools import groupby

from msgspec.structs import replace

from gateway.settings.models import Log
from gateway.settings.secrets import SECRETS
from gateway.telemetry.report import BatchObserver, CallReport
from gateway.telemetry.throttle import RepeatFilter, stderr_handler

log = logging.getLogger("eragate")

NAME_CHARACTERS = 80
CAUSE_CHARACTERS = 400
MESSAGE_CHARACTERS = 2000
CUT = "..."

_PLAIN_WORD = re.compile(r'[^ ="\\]+')
_to_json = json.JSONEncoder(separators=(",", ":")).encode


def configure_logging(settings: Log) -> None:
    handler = stderr_handler()
    handler.setFormatter(_JsonFormatter() if settings.format == "json" else _TextFormatter())
    handler.addFilter(repeats := RepeatFilter())
    atexit.register(repeats.flush)
    level = logging.getLevelNamesMapping()[settings.level.upper()]
    # Libraries log only warnings and worse, since their lower levels hold headers and payloads.
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
    logging.getLogger("eragate").setLevel(level)
    logging.captureWarnings(True)


def call_logger(settings: Log, quotes: Callable[[], bool] = lambda: False) -> BatchObserver:
    """An observer that logs one line for each call. `quotes` gives `log.server_errors` as it is now."""
    lowest = logging.getLevelNamesMapping()[settings.level.upper()]

    def observe(*reports: CallReport) -> None:
        if not quotes():
            reports = tuple(
                replace(it, cause=replace(it.cause, quoted="")) if it.cause else it for it in reports
            )
        for has_failed, alike in groupby(reports, lambda it: it.outcome == "failed"):
            if (level := logging.WARNING if has_failed else logging.INFO) >= lowest:
                log.log(level, "call", extra={"calls": list(alike)})

    return observe


def _call_words(report: CallReport) -> str:
    client = report.client
    words = [word(report.method), report.outcome]
    if report.tool is not None:
        words.append(f"tool={word(report.tool)}")
    if report.asked:
        words.append("asked=true")
    words.append(f"server_ms={report.server_seconds * 1000:.1f}")
    if report.person_seconds:
        words.append(f"person_ms={report.person_seconds * 1000:.0f}")
    if report.mount:
        words.append(f"mount={report.mount}")
    words.append(f"upstream={word(report.upstream)}")
    if report.principal is not None:
        words.append(f"principal={word(report.principal)}")
    words.append(f"client={word(client.name)}/{word(client.version)}")
    words.append(f"protocol={word(client.protocol)} transport={client.transport}")
    if report.capabilities is not None:
        words.append(f"capabilities={word(','.join(report.capabilities), CAUSE_CHARACTERS)}")
    words += [f"{name}={word(text, CAUSE_CHARACTERS)}" for name, text in _failure(report).items()]
    return " ".join(words)


def _call_fields(report: CallReport) -> dict[str, object]:
    client = report.client
    entry: dict[str, object] = {
        "message": "call",
        "method": _shorten(report.method),
        "outcome": report.outcome,
        "tool": report.tool and _shorten(report.tool),
        "server_ms": round(report.server_seconds * 1000, 1),
        "upstream": _shorten(report.upstream),
        "principal": report.principal and _shorten(report.principal),
        "client": _shorten(client.name),
        "client_version": _shorten(client.version),
        "era": client.era,
        "protocol": _shorten(client.protocol),
        "transport": client.transport,
    }
    if report.asked:
        entry["asked"] = True
    if report.person_seconds:
        entry["person_ms"] = round(report.person_seconds * 1000)
    if report.mount:
        entry["mount"] = report.mount
    if report.capabilities is not None:
        entry["capabilities"] = _shorten(",".join(report.capabilities), CAUSE_CHARACTERS)
    return entry | {name: _shorten(text, CAUSE_CHARACTERS) for name, text in _failure(report).items()}


def _failure(report: CallReport) -> dict[str, str]:
    if not (cause := report.cause):
        return {}
    known = {"error_id": cause.id, "cause": cause.words, "server_error": cause.quoted.lstrip(".: ")}
    return {name: text for name, text in known.items() if text}


def word(name: str, limit: int = NAME_CHARACTERS) -> str:
    """A name as it is if it cannot be taken for another field, else in quotes."""
    name = _shorten(name, limit)
    if name.isprintable() and _PLAIN_WORD.fullmatch(name):
        return name
    return _printable(json.dumps(name, ensure_ascii=False))


def _shorten(text: str, limit: int = NAME_CHARACTERS) -> str:
    text = SECRETS.scrub(text)  # Before the cut, which could leave half of a secret.
    return text if len(text) <= limit else text[:limit] + CUT


def _printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _timestamp(now: float) -> str:
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(now))}.{int(now % 1 * 1000):03}Z"


class _TextFormatter(logging.Formatter):
    """Formats a log record as one line of text, with any traceback indented below it."""

    def format(self, record: logging.LogRecord) -> str:
        opening = f"{_timestamp(record.created)} {record.levelname.lower():7} "
        if reports := getattr(record, "calls", None):
            return "\n".join(opening + _call_words(report) for report in reports)
        source = "" if record.name == "eragate" else f"{record.name}: "
        lines = [f"{opening}{source}{record.getMessage()}"]
        if record.exc_info:
            lines += self.formatException(record.exc_info).split("\n")
        return "\n    ".join(_printable(_shorten(line, MESSAGE_CHARACTERS)) for line in lines)


class _JsonFormatter(logging.Formatter):
    """Formats a log record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {"time": _timestamp(record.created), "level": record.levelname.lower()}
        if reports := getattr(record, "calls", None):
            return "\n".join(_to_json(entry | _call_fields(report)) for report in reports)
        entry |= {"message": _shorten(record.getMessage(), MESSAGE_CHARACTERS), "logger": record.name}
        if record.exc_info:
            lines = self.formatException(record.exc_info).split("\n")
            entry["exception"] = "\n".join(_shorten(line, MESSAGE_CHARACTERS) for line in lines)
        return _to_json(entry)
