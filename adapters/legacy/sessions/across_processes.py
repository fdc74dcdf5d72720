"""LEGACY: a client's answers, cancellations and own streams, each of which may reach any process.

An unsolicited message goes on one stream (2025-11-25, basic/transports): the newest. Older ones stand by,
since a client would reopen any that we closed.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from adapters.legacy.calls.channel import ReplyChannel
from adapters.legacy.calls.stored import is_call_name
from adapters.legacy.sessions.own_stream import OwnStream
from adapters.legacy.sessions.record import SessionRecord
from adapters.legacy.sessions.session import Session
from gateway.protocol.jsonrpc import Fields, Message, Unreadable, load
from gateway.store.base import BadRecord, StoreError
from gateway.upstream.seam import Caller


async def deliver_answer(session: Session, message: Message, caller: Caller) -> None:
    """Give an answer to the call that its id names.

    If the store is down and the call's stream is not here, the answer is held until the store is back.
    """
    name, limits = str(message.id).partition("-")[0], session.limits
    if not is_call_name(name):
        return

    async def hold() -> None:
        try:
            with session.call_named(name) as held:
                await held.answer(message, caller, limits.input_seconds)
        finally:
            session.held_answers -= 1

    try:
        with session.call_named(name) as call:
            await call.answer(message, caller, limits.store_seconds if call.has_stream else 0)
    except StoreError as problem:
        if isinstance(problem, BadRecord) or session.held_answers >= limits.session_calls:
            raise
        session.held_answers += 1
        session.spawn(hold())


async def cancel(session: Session, params: Fields) -> None:
    if "requestId" not in params:
        return
    request_id = bytes(params["requestId"])
    with ExitStack() as held:
        if session.store and session.is_shared:
            with suppress(StoreError):
                for name in await session.store.open_calls(session.id):
                    await held.enter_context(session.call_named(name)).refresh()
        found = await cancel_here(session, request_id)
    if not found:
        # A plain call has no record: only the process that runs it knows it.
        await session.signal("cancel", request_id)


async def cancel_here(session: Session, request_id: bytes) -> bool:
    """Cancel this process's call with that id. False if another process may have the call.

    Some clients use one id for overlapping calls. Then none is cancelled, rather than the wrong one.
    """
    try:
        wanted = load(request_id)
    except Unreadable:
        return True  # No process has a call with such an id.
    matching = [call for call in session.calls.values() if call.is_open_as(wanted)]
    if len(matching) == 1:
        await matching[0].cancel()
    return bool(matching)


async def hold_stream(session: Session, channel: ReplyChannel, ends_if_refused: bool) -> None:
    """Keep `channel` open as the client's own stream, until this is cancelled or the session ends.

    With `ends_if_refused` it also returns once the server refuses the session's token.
    """
    runtime = session.runtime
    stream = OwnStream(runtime, channel)

    def goes_on() -> bool:
        return not (session.ended or (ends_if_refused and session.is_refused))

    def resign(record: SessionRecord) -> SessionRecord:
        return replace(record, stream=None) if record.stream == stream.id else record

    session.streams += 1
    runtime.streaming.add(session.id)
    try:
        if session.is_shared:
            # This event carries `retry`: left to their default, the official clients give up within 3 s.
            await channel.send([(stream.id, b"")])
        while goes_on():
            await _serve_while_newest(session, stream, goes_on)
            while session.record.stream is not None and goes_on():
                await session.changed()
    finally:
        session.streams -= 1
        if not session.streams:
            runtime.streaming.discard(session.id)
        if session.record.stream == stream.id and not session.ended:
            runtime.spawn(session.change_even_if_unstored(resign))


async def _serve_while_newest(session: Session, stream: OwnStream, goes_on: Callable[[], bool]) -> None:
    def appoint(record: SessionRecord) -> SessionRecord:
        return replace(record, stream=stream.id, had_stream=True)

    follows_gap = session.record.had_stream and session.stream is None
    session.stream = stream
    session.feed_stream(follows_gap)
    try:
        is_stored = await session.change_even_if_unstored(appoint)
        while goes_on() and (session.record.stream == stream.id or not is_stored):
            await session.changed()
            if not is_stored and session.record.stream != stream.id:
                if session.stream is not stream:
                    return
                is_stored = await session.change_even_if_unstored(appoint)
    finally:
        stream.stop_feeds()
        if session.stream is stream:
            session.stream = None
