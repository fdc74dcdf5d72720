"""The report on each finished call, for the log, the metrics and the status page."""

from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from typing import Literal, Protocol

from msgspec import Raw, Struct

from gateway.protocol.errors import INTERNAL_ERROR, RpcError
from gateway.protocol.faults import Cause, Outcome
from gateway.protocol.jsonrpc import Message, Response, field, load, raw

UNDETECTED = "(undetected)"
"""The upstream in the report of a request that ended before a probe had found it a server."""

_CAPABILITY_BYTES = 1 << 16
_TRUE = Raw(b"true")
_INPUT_REQUIRED = Raw(b'"input_required"')

WAITING_MARK = raw({"eragate/waiting": True})
"""The `_meta` of a result, or the `data` of an error, which says only that `ask` has a question open."""


class Client(Struct, frozen=True, gc=False):
    """A client as reports describe it. Its name and version are its own claims, of any length and content."""

    name: str
    version: str
    era: Literal["legacy", "modern"]
    protocol: str
    transport: str


class CallReport(Struct, gc=False):
    """What became of one finished call: who made it, where it went, its outcome and its durations."""

    client: Client
    principal: str | None
    upstream: str
    method: str
    tool: str | None
    outcome: Outcome
    server_seconds: float
    person_seconds: float = 0.0
    features: tuple[str, ...] = ()
    """Era-specific features that the call really used, by the adapter's names for them."""
    mount: str = ""
    asked: bool = False
    """The call ended with a question open, for a later call to go on with."""
    is_relayed: bool = False
    """A legacy client's call that went to a legacy server."""
    cause: Cause | None = None
    capabilities: tuple[str, ...] | None = None
    """What the client declared, if the call is a handshake."""
    requires_input: bool = False
    """A modern client got `input_required`."""
    is_follow_up: bool = False
    """A modern client came back after an `input_required`."""


class RefusalReport(Struct, gc=False):
    """A request that was turned away before it became a call."""

    cause: Cause | None
    """None if the request is a call, whose own report has it."""
    request: str
    """Its HTTP method and path, if the refusal is an HTTP status."""
    client: str
    """What the client calls itself, in `User-Agent`."""
    mount: str = ""
    status: int = 0
    peer: str | None = None
    principal: str | None = None
    tool: str | None = None

    @property
    def id(self) -> str:
        """Equal refusals have one id, since the log only counts their repeats."""
        seen = str(self.cause), self.request, self.client, self.mount, self.peer, self.principal, self.tool
        return sha256(ascii(seen).encode()).hexdigest()[:8]


Observer = Callable[[CallReport], None]
RefusalObserver = Callable[[RefusalReport], None]


class BatchObserver(Protocol):
    def __call__(self, *reports: CallReport) -> None: ...


def capability_names(declared: Raw | None) -> tuple[str, ...]:
    """A client's capabilities, two levels deep: `elicitation.form`, `roots.listChanged`, `sampling`."""
    try:
        capabilities = load(declared) if declared and len(declared) <= _CAPABILITY_BYTES else None
    except RpcError:
        capabilities = None
    names: list[str] = []
    for name, value in capabilities.items() if isinstance(capabilities, dict) else ():
        if isinstance(value, dict):
            names += [f"{name}.{key}" for key, it in value.items() if it not in (False, None)] or [name]
    return tuple(sorted(names))


def tool_of(message: Message) -> str | None:
    with suppress(RpcError):
        return field(message.params or {}, "name", str) if message.method == "tools/call" else None
    return None


def outcome_of(response: Response) -> Outcome:
    if response.result is not None:
        return (
            "tool_error"
            if response.result.get("isError") == _TRUE and not waits_for_answer(response)
            else "ok"
        )
    if waits_for_answer(response):
        return "ok"
    return "failed" if response.error and response.error.code == INTERNAL_ERROR else "refused"


def waits_for_answer(response: Response) -> bool:
    """Whether `ask` made this response, to say that a question is open. That is no failure."""
    if response.result is not None:
        return response.result.get("_meta") == WAITING_MARK
    return response.error is not None and response.error.data == WAITING_MARK


def requires_input(response: Response) -> bool:
    return (response.result or {}).get("resultType") == _INPUT_REQUIRED


def leaves_question_open(response: Response) -> bool:
    return requires_input(response) or waits_for_answer(response)
