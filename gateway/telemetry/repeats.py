"""The log's one throttle. Anyone can cause a warning or a refusal, so repeats are only counted."""

import logging
import threading
from collections import Counter, defaultdict

from gateway.settings.secrets import SECRETS

log = logging.getLogger("eragate")

SUMMARY_SECONDS = 60
DISTINCT_CAUSES = 50
"""How many different lines one logging statement gets in a period. Its others are counted together."""
_COMPARED_CHARACTERS = 2000
_OTHERS = "various causes"
_SUMMARY = "%s %d more within %d s: %s"


class RepeatFilter(logging.Filter):
    """Passes a warning at once, and sums up its repeats in one line at the end of the period.

    A record with `extra={"refusal": cause}` is throttled at any level, and by that cause alone.
    The line of a call always passes, and so does a child's standard error, which is information.
    """

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.RLock()
        self._repeats = defaultdict[tuple[str, int, int, str], Counter[str]](Counter)

    def filter(self, record: logging.LogRecord) -> bool:
        refusal = getattr(record, "refusal", None)
        is_warning = record.levelno == logging.WARNING and not hasattr(record, "call")
        if record.msg is _SUMMARY or not (refusal or is_warning):
            return True
        try:
            cause = SECRETS.scrub(refusal or record.getMessage())[:_COMPARED_CHARACTERS]
        except (TypeError, ValueError):
            return True  # The handler reports a bad format, without failing whoever logged it.
        with self._lock:
            if not self._repeats:
                timer = threading.Timer(SUMMARY_SECONDS, self.flush)
                timer.daemon = True
                timer.start()
            verb = "Refused" if refusal else "Left out"
            repeats = self._repeats[record.pathname, record.lineno, record.levelno, verb]
            if cause not in repeats and len(repeats) < DISTINCT_CAUSES:
                repeats[cause] = 0
                return True
            if cause not in repeats:
                cause = _OTHERS if refusal else f"various warnings like {next(iter(repeats))}"
            repeats[cause] += 1
        return False

    def flush(self) -> None:
        with self._lock:
            counted, self._repeats = self._repeats, defaultdict(Counter)
        for (_, _, level, verb), repeats in counted.items():
            for cause, count in (+repeats).items():
                log.log(level, _SUMMARY, verb, count, SUMMARY_SECONDS, cause)
