"""LEGACY: what all the sessions of one process share, and how it stops without losing a call."""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from adapters.legacy.calls.driver import CallDriver
from adapters.legacy.settings import LegacySettings
from gateway.background import BackgroundTasks, until
from gateway.front.failures import DRAINED, EXPECTED_FAILURES, explain, internal
from gateway.protocol.faults import Fault
from gateway.protocol.jsonrpc import Response
from gateway.quota import Hold, Quota
from gateway.telemetry.causes import with_id
from gateway.telemetry.report import Observer, RefusalObserver, RefusalReport
from gateway.upstream.seam import Caller

TOUCH_SHARE = 0.1
"""After this part of `limits.session_idle_seconds`, a session in use has its stored lifetime extended."""


class Runtime:
    """The process's open calls and background work, and its way to the settings in force."""

    def __init__(
        self, settings: Callable[[], LegacySettings], observe: Observer, refused: RefusalObserver
    ) -> None:
        self.settings = settings
        self.observe = observe
        self.refused = refused
        self.loop = asyncio.get_running_loop()
        self.calls: dict[CallDriver, Hold] = {}
        """The open calls, each with the room for its arguments, which may outlast its request."""
        self.call_quota = Quota()
        self.streaming: set[str] = set()
        """The ids of the sessions that hold a stream of their own open here."""
        self.is_draining = False
        self.claims_allowed_at = 0.0
        """Until this time no answer may claim a call: see `CallHost.claims_allowed_at`."""
        self._background = BackgroundTasks(EXPECTED_FAILURES)
        self.spawn = self._background.spawn

    @property
    def lifetime(self) -> float:
        """The seconds for which the store keeps a session after a touch."""
        return self.settings().limits.session_idle_seconds * (1 + 3 * TOUCH_SHARE)

    def refuse(self, problem: Exception, caller: Caller) -> Response:
        """The answer to a message that failed outside any call. It is reported, unless it has been."""
        is_new = not (isinstance(problem, Fault) and problem.is_reported)
        failure, _ = explain(problem)
        if is_new:
            client = caller.headers.get("User-Agent", "")
            report = RefusalReport(
                failure.cause, "a message", client, caller.mount, principal=caller.principal
            )
            self.refused(report)
            failure.cause = replace(failure.cause, id=report.id)
        return with_id(failure)

    async def finish_calls(self, deadline: float) -> None:
        """Wait for the calls of this moment, and for any whose answer can only come here."""
        self.is_draining = True
        begun = set(self.calls)

        def are_finished() -> bool:
            self.hand_over_calls()
            return not any(call in begun or call.is_waiting for call in self.calls)

        await until(are_finished, deadline)

    def hand_over_calls(self) -> None:
        """Let go of those that wait in a shared store: their clients resume them elsewhere."""
        for call in [call for call in self.calls if call.can_move]:
            call.hand_over()

    def fail_calls(self) -> None:
        """Those still open at the deadline each get their one answer."""
        self.is_draining = True
        waiting, running = f"{DRAINED}, before the client had answered", f"{DRAINED}; the outcome is unknown"
        self.hand_over_calls()
        for call in self.calls:
            if not call.can_move:
                self.spawn(call.fail(internal(waiting if call.is_waiting else running, remedy="limit")))

    async def close(self, seconds: float) -> None:
        """Give background work, such as telling a server of a cancellation, a moment to finish."""
        await self._background.close(seconds)
