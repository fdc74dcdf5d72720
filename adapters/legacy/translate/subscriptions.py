"""LEGACY list-changed notifications and `resources/subscribe`, over `subscriptions/listen`.

Only the filter is stored. A listen lasts while the client's own stream does.
"""

import asyncio
from contextlib import suppress

from msgspec.structs import replace

from adapters.legacy.sessions.own_stream import Feed, OwnStream
from adapters.legacy.sessions.record import SessionRecord
from adapters.legacy.sessions.session import Session, envelope_of
from gateway.protocol.bounds import URI_BYTES, check_size
from gateway.protocol.envelope import LIST_CHANGES, UPDATED
from gateway.protocol.errors import INTERNAL_ERROR, RpcError
from gateway.protocol.jsonrpc import Notification, encode_notification, fields
from gateway.upstream.listens import SharedListens, Watch
from gateway.upstream.seam import Caller, UpstreamFault

_OPENING_SECONDS = 1
"""How long a request is held back for a listen that is opening, so that it misses no change."""


async def feed_changes(listens: SharedListens, session: Session, stream: OwnStream, feed: Feed) -> None:
    """Listen, as the session's present caller, for whatever its record asks for. Runs until cancelled."""

    def deliver(notification: Notification) -> None:
        stream.post(encode_notification(notification.method, notification.params))

    caller = session.caller
    watch = feed.watch = listens.watch(caller, envelope_of(session), session.record.list_changes, deliver)
    uris: set[str] = set()
    noting = session.spawn(_note_refusals(session, watch, caller))
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(_OPENING_SECONDS):
                await watch.ready()
                await _match_filter(session, watch, uris)
        feed.opened.set()
        if feed.follows_gap:
            _catch_up(session.record, stream)
        while True:
            if set(session.record.subscriptions) == uris:
                await session.changed()
            else:
                await _match_filter(session, watch, uris)
                session.spawn(session.signal("listening"))
    finally:
        noting.cancel()
        watch.close()


async def subscribe(listens: SharedListens, session: Session, uri: str) -> None:
    check_size("The URI", uri.encode(), URI_BYTES)
    limit = session.limits.session_subscriptions

    def add(record: SessionRecord) -> SessionRecord:
        if uri in record.subscriptions:
            return record
        if len(record.subscriptions) >= limit:
            raise RpcError(
                INTERNAL_ERROR,
                f"Too many subscriptions: limits.session_subscriptions ({limit})",
                remedy="limit",
            )
        return replace(record, subscriptions=(*record.subscriptions, uri))

    add(session.record)
    while watch := await _open_watch(session):
        try:
            await watch.subscribe(uri)
            # A watch that closes with its feed stops waiting, though the server has not answered.
            if await _open_watch(session) is watch:
                await session.change(add)
                return
        finally:
            if uri not in session.record.subscriptions:
                watch.unsubscribe(uri)
    await listens.check(session.caller, envelope_of(session), uri)
    await session.change(add)
    if session.record.stream is not None:
        # The stream is at another process, which says when it is listening.
        with suppress(TimeoutError):
            async with asyncio.timeout(_OPENING_SECONDS):
                await session.changed()


async def unsubscribe(session: Session, uri: str) -> None:
    await session.change(
        lambda record: replace(record, subscriptions=tuple(u for u in record.subscriptions if u != uri))
    )


async def _open_watch(session: Session) -> Watch | None:
    """The watch that feeds the session's stream, if that is in this process."""
    if session.stream:
        await session.stream.until_fed()
    return session.stream.feed.watch if session.stream and session.stream.feed else None


async def _note_refusals(session: Session, watch: Watch, caller: Caller) -> None:
    while True:
        await watch.refused()
        session.note_refusal(caller)


async def _match_filter(session: Session, watch: Watch, uris: set[str]) -> None:
    """Make the watch, and `uris` with it, hold just the subscriptions in the session's record."""
    wanted = set(session.record.subscriptions)
    added, removed = wanted - uris, uris - wanted
    uris ^= added | removed
    for uri in removed:
        watch.unsubscribe(uri)
    for uri in added:
        watch.keep(uri)
    with suppress(TimeoutError, RpcError, UpstreamFault):
        async with asyncio.timeout(_OPENING_SECONDS):
            for uri in added:
                await watch.subscribe(uri)


def _catch_up(record: SessionRecord, stream: OwnStream) -> None:
    """Nothing is replayed, so tell the client that anything may have changed."""
    for change in record.list_changes:
        stream.post(encode_notification(LIST_CHANGES[change]))
    for uri in record.subscriptions:
        stream.post(encode_notification(UPDATED, fields(uri=uri)))
