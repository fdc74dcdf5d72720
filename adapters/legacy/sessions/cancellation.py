"""LEGACY: finding the call that `notifications/cancelled` means, in whichever process it is."""

from contextlib import ExitStack, suppress

from adapters.legacy.sessions.session import Session
from gateway.protocol.jsonrpc import Fields, Unreadable, load
from gateway.store.base import StoreError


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
