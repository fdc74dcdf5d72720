"""LEGACY: which of a client's own streams gets the unsolicited messages, over all processes.

Each message goes on one stream (2025-11-25, basic/transports): the newest. Older ones stand by, since a
client would reopen any that we closed.
"""

from collections.abc import Callable

from msgspec.structs import replace

from adapters.legacy.calls.channel import ReplyChannel
from adapters.legacy.sessions.own_stream import OwnStream
from adapters.legacy.sessions.record import SessionRecord
from adapters.legacy.sessions.session import Session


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
