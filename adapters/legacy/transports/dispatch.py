"""LEGACY: what each message from a client sets going, whatever transport brought it."""

import asyncio
import logging
from itertools import count

from msgspec import UNSET

from adapters.legacy.calls.channel import BatchChannel, ReplyChannel
from adapters.legacy.calls.driver import CallDriver
from adapters.legacy.sessions.across_processes import cancel
from adapters.legacy.sessions.handshake import client_info, open_session
from adapters.legacy.sessions.registry import Sessions
from adapters.legacy.sessions.session import Session
from adapters.legacy.settings import Workarounds
from gateway.front.failures import EXPECTED_FAILURES, for_model, internal, response_for
from gateway.large_messages import read_message
from gateway.protocol import sse
from gateway.protocol.errors import INVALID_REQUEST, RpcError
from gateway.protocol.faults import Cause
from gateway.protocol.jsonrpc import Id, Message, Response, encode_request, encode_response, fields
from gateway.protocol.reading import Malformed, decode, split
from gateway.quota import SMALL_BYTES, Hold
from gateway.settings.models import Limits
from gateway.telemetry.causes import with_id
from gateway.telemetry.report import CallReport, Client, tool_of
from gateway.upstream.seam import Caller, Challenge, NotSent, OutcomeUnknown

log = logging.getLogger("eragate")

KEEP_ALIVE_ID = "keep-alive-"
"""The start of the ids of the gateway's own pings."""
_pings = count(1)


def keep_alive(workarounds: Workarounds) -> bytes:
    """What keeps a silent event stream open."""
    if workarounds.keep_alive == "ping":
        return sse.frame(encode_request(f"{KEEP_ALIVE_ID}{next(_pings)}", "ping"))
    return sse.KEEP_ALIVE if workarounds.keep_alive == "comment" else b""


def request_id(message: Message) -> Id | None:
    """A request's id. None for a notification or a response."""
    return None if message.method is None or message.id is UNSET else message.id


async def stand_in(sessions: Sessions, version: str, caller: Caller, transport: str) -> Session:
    """The workaround `legacy.sessionless`: a session with no capabilities, for a client that made none."""
    params = fields(protocolVersion=version, capabilities={}, clientInfo=client_info({}))
    session, _ = await open_session(sessions, params, caller, transport, stored=False)
    await receive(session, Message("2.0", method="notifications/initialized"), caller)
    return session


async def verify(sessions: Sessions, caller: Caller, transport: str) -> None:
    backend = await sessions.backends(caller.mount).choose(Client("", "", "legacy", "", transport), caller)
    await backend.verify(caller, None)


async def challenge_early(sessions: Sessions, caller: Caller, transport: str) -> None:
    """A connection can get a real 401 only as it opens, so ask the server then. Raises `Challenge`."""
    if caller.principal is not None:
        return
    try:
        await verify(sessions, caller, transport)
    except Challenge:
        raise
    except EXPECTED_FAILURES:
        return  # The client will hear of it in answer to `initialize`.


async def request(
    session: Session, id: Id, message: Message, caller: Caller, channel: ReplyChannel
) -> CallDriver | None:
    """Start a call, without waiting for it; or refuse it."""
    runtime, method, caller = session.runtime, message.method or "", session.accept(caller)
    limits = runtime.settings().limits
    account, params = caller.account, message.params
    size = sum(map(len, params.values())) if params else 0
    if method == "initialize":
        refusal = response_for(RpcError(INVALID_REQUEST, "This session is already initialized"))
    elif len(session.calls) >= limits.session_calls and method != "ping":
        refusal = internal(
            f"Too many calls at once: limits.session_calls ({limits.session_calls})", remedy="limit"
        )
    elif method != "ping" and not runtime.call_quota.admits(account.name, 1, limits.calls):
        refusal = internal(f"Too many calls at once: limits.calls ({limits.calls})", remedy="limit")
    elif (
        limits.calls_per_minute
        and method != "ping"
        and (too_soon := account.rate.refusal(account.name, limits.calls_per_minute))
    ):
        refusal = for_model(method, Cause(too_soon[0], "limit"))
    elif size < SMALL_BYTES:
        return session.start_call(id, method, params, caller, channel)
    elif (hold := Hold(account)).cover(size):
        call = session.start_call(id, method, params, caller, channel)
        runtime.calls[call].take_over(hold)
        return call
    else:
        refusal = internal(f"{account.budget.refusal}; the call was not run", remedy="limit")
    refusal = with_id(refusal)
    report = CallReport(
        session.client,
        caller.principal,
        session.record.side.upstream,
        method,
        tool_of(message),
        "refused",
        0,
        mount=caller.mount,
        is_relayed=session.record.side.is_relayed,
        cause=refusal.cause,
    )
    runtime.observe(report)
    await channel.finish((None, encode_response(id, refusal)))
    return None


async def receive(session: Session, message: Message, caller: Caller) -> None:
    """Take a notification or a response."""
    caller = session.accept(caller)
    if isinstance(message.id, str) and message.id.startswith(KEEP_ALIVE_ID):
        return
    if message.method == "notifications/cancelled":
        work = cancel(session, message.params or {})
    else:
        work = session.backend.receive(session, message, caller)
    # A sender that hangs up must not leave a write to the store half done.
    try:
        await (asyncio.shield(session.spawn(work)) if session.is_shared else work)
    except (NotSent, OutcomeUnknown) as fault:
        # The call that it belongs to fails by itself; an HTTP error would end the whole session.
        log.warning("A client's message did not reach the server: %s", fault)


async def batch(session: Session, data: bytes, caller: Caller, channel: ReplyChannel) -> bool:
    """Treat each item as if it had come alone. False if no response will follow."""
    if "batches" not in session.features:
        raise Malformed(
            INVALID_REQUEST, f"Protocol version {session.client.protocol} has no batches", remedy="version"
        )
    messages = await read_message(_decode_batch, data, session.limits)
    answered = sum(isinstance(m, Malformed) or request_id(m) is not None for m in messages)
    gathered = BatchChannel(channel, answered, caller.account)
    for message in messages:
        if isinstance(message, Malformed):
            await gathered.finish((None, encode_response(message.id, Response(error=message.error))))
        elif (id := request_id(message)) is not None:
            await request(session, id, message, caller, gathered)
        else:
            await receive(session, message, caller)
    return answered > 0


def split_batch(data: bytes, limits: Limits) -> list[bytes]:
    return split(data, limits.nesting, limits.session_calls, "limits.session_calls")


def _decode_batch(data: bytes, limits: Limits) -> list[Message | Malformed]:
    if not (items := split_batch(data, limits)):
        reason = f"A batch holds from 1 to limits.session_calls ({limits.session_calls}) messages"
        raise Malformed(INVALID_REQUEST, reason, remedy="limit")
    messages: list[Message | Malformed] = []
    for item in items:
        try:
            messages.append(decode(item))
        except Malformed as problem:
            messages.append(problem)
    return messages
