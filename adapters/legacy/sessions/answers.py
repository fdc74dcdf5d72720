"""LEGACY: bringing a client's answer to the call that asked, in whichever process it arrives."""

from adapters.legacy.calls.stored import is_call_name
from adapters.legacy.sessions.session import Session
from gateway.protocol.jsonrpc import Message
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
