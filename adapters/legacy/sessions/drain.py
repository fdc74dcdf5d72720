"""LEGACY: stopping a process without losing a call."""

from adapters.legacy.sessions.runtime import Runtime
from gateway.background import until
from gateway.front.failures import DRAINED, internal


async def finish_calls(runtime: Runtime, deadline: float) -> None:
    """Wait for the calls of this moment, and for any whose answer can only come here."""
    runtime.is_draining = True
    begun = set(runtime.calls)

    def are_finished() -> bool:
        hand_over_calls(runtime)
        return not any(call in begun or call.is_waiting for call in runtime.calls)

    await until(are_finished, deadline)


def hand_over_calls(runtime: Runtime) -> None:
    """Let go of those that wait in a shared store: their clients resume them elsewhere."""
    for call in [call for call in runtime.calls if call.can_move]:
        call.hand_over()


def fail_calls(runtime: Runtime) -> None:
    """Those still open at the deadline each get their one answer."""
    waiting, running = f"{DRAINED}, before the client had answered", f"{DRAINED}; the outcome is unknown"
    hand_over_calls(runtime)
    for call in runtime.calls:
        if not call.can_move:
            runtime.spawn(call.fail(internal(waiting if call.is_waiting else running, remedy="limit")))
