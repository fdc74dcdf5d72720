"""The one seam: a modern request goes in, notifications flow, exactly one response comes out."""

from collections.abc import Awaitable, Callable, Coroutine, Mapping
from types import MappingProxyType
from typing import Any, Protocol, Self

from msgspec import Struct

from gateway.protocol.envelope import LOG_LEVEL, PROGRESS_TOKEN, TRACE_KEYS
from gateway.protocol.errors import INTERNAL_ERROR, Error, error
from gateway.protocol.faults import Fault, Remedy
from gateway.protocol.jsonrpc import Fields, Notification, Response
from gateway.quota import UNCOUNTED, Account

Owner = tuple[str, str, str]
"""A mount, and there a caller's name or else its legacy session. Stored questions are filed by it."""

Context = tuple[Owner | None, str]
"""An authorization context (2026-07-28, server/utilities/caching): two tokens of one owner are two."""

PER_REQUEST = frozenset({PROGRESS_TOKEN, LOG_LEVEL, *TRACE_KEYS})


class Caller(Struct, frozen=True, gc=False):
    """Who sent a request. It holds a token, so it is never logged or stored."""

    authorization: str | None = None
    principal: str | None = None
    """The caller's name, if the gateway has verified it."""
    credential: str = ""
    """A digest of all that tells a server who is calling; empty for the anonymous."""
    headers: Mapping[str, str] = MappingProxyType({})
    """What the client sent, looked up without regard to case. An upstream takes its allow list from it."""
    mount: str = ""
    """The name of the mount that admitted the caller; empty for `/mcp`."""
    session: str = ""
    """The id of the legacy session that the request belongs to. It tells anonymous callers apart."""
    account: Account = UNCOUNTED
    """Whose quotas the request counts towards."""

    forwarded: str = ""
    """A digest of its `forward_headers`, which tell apart the users behind one token. Empty without any."""
    is_private: bool = False
    """It is anonymous, at a gateway that only one person can reach."""

    @property
    def owner(self) -> str:
        """Who the caller is known as; empty for the anonymous. A principal outlasts a change of token."""
        if self.principal is None:
            return self.credential
        return f"principal:{self.principal}" + (self.forwarded and f"\n{self.forwarded}")

    def __repr__(self) -> str:
        return f"Caller(principal={self.principal!r})"


class Request(Struct, gc=False):
    """A modern request. It has no id: whoever puts it on a wire makes one."""

    method: str
    params: Fields
    """The params without their `_meta`, which is in `meta`."""
    meta: Fields
    caller: Caller
    param_headers: Mapping[str, str] | None = None
    """`Mcp-Param-*` headers. None means that the gateway originates the request and works them out."""
    fresh: bool = False
    """The server itself must answer, not a cache."""
    sent_id: int | None = None
    """The id under which it last went on a wire, for spans."""


Notify = Callable[[Notification], Awaitable[None]]
Sending = Coroutine[Any, Any, Response]
"""What an `async def send` returns. A wrapper that only chooses can pass on another's, and save a frame."""


async def ignore(notification: Notification) -> None:
    """A `Notify` for requests whose notifications nobody wants."""


class Upstream(Protocol):
    """Whatever answers modern requests: a server, or a wrapper around one."""

    def send(self, request: Request, notify: Notify) -> Sending:
        """Answer a request, or raise an `UpstreamFault`. Cancelling this cancels the request."""


UNKNOWN_OUTCOME = "; the outcome is unknown"


class UpstreamFault(Fault):
    """No response came."""

    def __init__(
        self,
        message: str,
        status: int | None = None,
        retry_after: float | None = None,
        *,
        remedy: Remedy | None = None,
        quoted: str = "",
    ) -> None:
        super().__init__(message, remedy, quoted)
        self.status = status
        self.retry_after = retry_after

    @classmethod
    def because_of(cls, fault: Fault, prefix: str = "", status: int | None = None) -> Self:
        """The same cause as a fault of this kind."""
        cause, wait = fault.cause, getattr(fault, "retry_after", None)
        return cls(prefix + cause.words, status, wait, remedy=cause.remedy, quoted=cause.quoted)

    def as_error(self) -> Error:
        known = {"status": self.status, "retryAfterSeconds": self.retry_after}
        data = {name: value for name, value in known.items() if value is not None}
        return error(INTERNAL_ERROR, str(self), data or None)


class Challenge(UpstreamFault):
    """The server refused the caller's credentials: 401 or 403, with its `WWW-Authenticate` header."""

    status: int
    remedy: Remedy = "token"
    outcome = "denied"

    def __init__(
        self,
        status: int,
        header: str | None,
        message: str = "",
        *,
        remedy: Remedy | None = None,
        quoted: str = "",
    ) -> None:
        message = message or f"The server refused the caller's credentials (HTTP {status})"
        super().__init__(message, status, remedy=remedy, quoted=quoted)
        self.header = header


class NotSent(UpstreamFault):
    """The request provably never reached the server."""


class OutcomeUnknown(UpstreamFault):
    """The request may have run."""

    def as_error(self) -> Error:
        failure = super().as_error()
        failure.message += UNKNOWN_OUTCOME
        return failure


def owner_of(caller: Caller) -> Owner | None:
    """Who owns what a request leaves behind. None for a stranger, whom nothing tells from the next."""
    if name := caller.owner:
        return caller.mount, name, ""
    return (caller.mount, "", caller.session) if caller.session or caller.is_private else None


def context_of(caller: Caller) -> Context:
    """A stateless server cannot tell anonymous callers apart, so to it they are all one context."""
    return owner_of(caller) if caller.credential or caller.principal else None, caller.credential


def lasting(meta: Fields) -> Fields:
    """`_meta` for a request that the gateway makes on behalf of several, and that may outlive them."""
    return {key: value.copy() for key, value in meta.items() if key not in PER_REQUEST}
