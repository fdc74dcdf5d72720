"""`subscriptions/listen`: compare what one principal can see, whenever the database has changed.

Whoever puts the request on a wire knows its id, and tags each message with it.
"""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from gateway.notes.call import NotesCall, Result
from gateway.notes.resources import find
from gateway.protocol.envelope import ACKNOWLEDGED
from gateway.protocol.errors import INVALID_PARAMS, RpcError
from gateway.protocol.jsonrpc import Fields, Notification, field, fields, required
from gateway.upstream.seam import Notify

POLL_SECONDS = 0.2
SUBSCRIPTIONS = 10_000  # Each subscription costs a query on the one thread that serves every caller.


class VisibleNotes(NamedTuple):
    """What a principal could see at one revision: hashes of the list and of each subscribed note."""

    revision: tuple[int, int]
    listing: int
    notes: dict[str, int]


async def listen(call: NotesCall, notify: Notify, closing: asyncio.Event) -> Result:
    wanted = required(call.params, "notifications", Fields)
    wants_list = bool(field(wanted, "resourcesListChanged", bool))
    uris = field(wanted, "resourceSubscriptions", list[str]) or []
    if len(uris) > SUBSCRIPTIONS:
        raise RpcError(INVALID_PARAMS, f"A listen takes at most {SUBSCRIPTIONS} resourceSubscriptions")

    def look(last: VisibleNotes | None) -> VisibleNotes:
        revision = call.db.revision()
        if last and last.revision == revision:
            return last
        listing = tuple((note.id, note.title) for note in call.visible_notes()) if wants_list else ()
        return VisibleNotes(
            revision, hash(listing), {uri: hash(note) for uri in uris if (note := find(call, uri))}
        )

    view = await call.db.run(look, None)
    uris = list(view.notes)
    # Tools and prompts never change, so a listen for their changes is not acknowledged.
    accepted = {"resourcesListChanged": wants_list, "resourceSubscriptions": uris}
    await notify(Notification(ACKNOWLEDGED, fields(notifications={k: v for k, v in accepted.items() if v})))

    while True:
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                await closing.wait()
        if closing.is_set():
            return {}
        last, view = view, await call.db.run(look, view)
        if view.listing != last.listing:
            await notify(Notification("notifications/resources/list_changed", {}))
        for uri in uris:
            if view.notes.get(uri) != last.notes.get(uri):
                await notify(Notification("notifications/resources/updated", fields(uri=uri)))
