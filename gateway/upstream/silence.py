"""The limit on a server's silence, `limits.server_seconds`, for every way of reaching a server."""

import asyncio
from types import TracebackType
from typing import Self

from gateway.upstream.seam import OutcomeUnknown


class SilenceLimit:
    """Ends its `async with` block with `OutcomeUnknown` once the server has been silent for too long."""

    __slots__ = ("_is_lifted", "_seconds", "_timeout")

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._timeout = asyncio.timeout(seconds)
        self._is_lifted = False

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, problem: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            await self._timeout.__aexit__(kind, problem, traceback)
        except TimeoutError:
            reason = f"The server was silent for limits.server_seconds ({self._seconds:g})"
            raise OutcomeUnknown(reason, remedy="limit") from None

    def pause(self) -> None:
        """Stop counting until `restart`: time spent on a slow client is not the server's silence."""
        if not self._timeout.expired():
            self._timeout.reschedule(None)

    def restart(self) -> None:
        if not self._is_lifted and not self._timeout.expired():
            self._timeout.reschedule(asyncio.get_running_loop().time() + self._seconds)

    def lift(self) -> None:
        """Stop counting for good, as for an acknowledged listen or a question to a person."""
        self._is_lifted = True
        self.pause()
