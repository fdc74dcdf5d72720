"""LEGACY: the two sides of a call's driver: what a backend sees of it, and what it needs of its session."""

import asyncio
from collections.abc import Awaitable, Coroutine
from typing import Any, Protocol, TypeVar

from adapters.legacy.calls.record import CallRecord, NeedsAnswers, Work
from adapters.legacy.settings import LegacyLimits
from gateway.protocol.faults import Cause, Outcome
from gateway.protocol.jsonrpc import Fields, Id, Response
from gateway.store.base import Store
from gateway.upstream.seam import Caller

T = TypeVar("T")


class Call(Protocol):
    """A client's request as its backend sees it. The backend reads it, and tells it things by method."""

    @property
    def name(self) -> str:
        """The gateway's id for the call. It is unique, unlike the client's own request ids."""

    @property
    def request_id(self) -> Id:
        """The id that the client gave its request."""

    @property
    def method(self) -> str: ...

    @property
    def params(self) -> Fields | None:
        """The params as the client sent them. After a question they are in `work`."""

    @property
    def tool(self) -> str | None: ...

    @property
    def relayed_to(self) -> str: ...

    @property
    def cause(self) -> Cause | None:
        """Why the call failed, once it has."""

    @property
    def caller(self) -> Caller:
        """The caller with the session's newest credentials. Read it anew for each request to the server."""

    @property
    def can_ask(self) -> bool:
        """Whether a question would reach the client."""

    @property
    def work(self) -> Work | None: ...

    @property
    def claimed(self) -> CallRecord | None:
        """The record with the client's answers, when the backend is called again after a `NeedsAnswers`."""

    async def emit(self, *messages: bytes) -> None:
        """Send messages ahead of the response."""

    async def emit_progress(self, message: bytes) -> None:
        """Like `emit`, for a message that the next of its kind outdates, and so need not be replayed."""

    def keep(self, work: Work) -> None:
        """Hold the backend's notes on the call, for when it has to be abandoned."""

    def note_tool(self, tool: str | None) -> None: ...

    def note_relayed(self, side: str) -> None:
        """The call goes to that side, though its session is not relayed whole."""

    def note_feature(self, feature: str) -> None:
        """The call used something that only the old era has."""

    def note_question(self, id: Id | None) -> None:
        """Within `serve`, the server waits for the client's answer to this request. None: it does not."""

    def note_wait(self, seconds: float) -> None:
        """The backend spent this long, within `serve`, waiting for the client."""


class CallHost(Protocol):
    """A session as the drivers of its calls see it."""

    id: str
    store: Store | None
    is_shared: bool
    ended: bool
    caller: Caller
    loop: asyncio.AbstractEventLoop

    @property
    def limits(self) -> LegacyLimits: ...

    @property
    def tick_seconds(self) -> float | None:
        """How often a waiting call sends progress to keep its client patient, if at all."""

    @property
    def is_draining(self) -> bool: ...

    @property
    def claims_allowed_at(self) -> float:
        """No call is claimed before this time. After a store's return, cancellations are written first."""

    def serve(self, call: Call) -> Awaitable[Response | NeedsAnswers]: ...

    def abandon(self, call: Call) -> None: ...

    def report(
        self,
        call: Call,
        outcome: Outcome,
        server_seconds: float,
        person_seconds: float,
        features: tuple[str, ...],
    ) -> None: ...

    def release(self, call: Call) -> None:
        """This process has nothing more to do for that call."""

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]: ...
