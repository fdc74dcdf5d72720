"""Opening the taps that the settings and the environment ask for. A tap is imported only if it is wanted."""

import logging

from gateway.settings.extras import missing_extra
from gateway.settings.models import CannotRun, Log
from gateway.telemetry.taps import Tap, wants_spans

log = logging.getLogger("eragate")


def open_taps(settings: Log) -> list[Tap]:
    taps: list[Tap] = []
    if settings.trace:
        from gateway.app.tracing.wire_trace import WireTrace

        taps.append(WireTrace(settings.trace))
    if wants_spans():
        try:
            from gateway.telemetry.spans import Spans

            taps.append(Spans())
        except ImportError:
            # The variables may be meant for a child, or for every program on the machine.
            log.warning(missing_extra("Sending the spans that OTEL_* asks for", "otel"))
        except ValueError as problem:
            raise CannotRun(f"An OTEL_* variable is not valid: {problem}") from None
    return taps
