"""`requestState`: what a server would have kept in memory, signed and carried by the client.

It comes back as untrusted input (2026-07-28, basic/patterns/mrtr, "Server Requirements").
"""

import base64
import hashlib
import hmac
import secrets
import time

import msgspec

from gateway.notes.access import secrets_match
from gateway.notes.call import NotesCall, ToolArguments
from gateway.protocol.errors import INVALID_PARAMS, RpcError

STATE_SECONDS = 600


class RequestState(msgspec.Struct):
    """The content of a `requestState`: who was asked what, and until when the answer counts."""

    principal: str
    method: str
    phase: str
    digest: str
    candidates: list[str]
    expires: int
    nonce: str


def sign(key: bytes, *parts: str) -> str:
    """An HMAC of the parts. The first names the purpose, so that no signature can pass for another kind."""
    return hmac.new(key, msgspec.json.encode(parts), "sha256").hexdigest()


def issue(call: NotesCall, phase: str, arguments: ToolArguments, candidates: list[str]) -> str:
    expires, nonce = int(time.time()) + STATE_SECONDS, secrets.token_urlsafe(16)
    state = RequestState(
        call.principal.name, "tools/call", phase, _digest(arguments), candidates, expires, nonce
    )
    payload = base64.urlsafe_b64encode(msgspec.json.encode(state)).decode()
    return f"{payload}.{sign(call.db.key, 'state', payload)}"


def verify(call: NotesCall, phase: str, arguments: ToolArguments, signed: str) -> RequestState:
    """The state, if it fits this call. Verify inside the transaction that spends the nonce."""
    payload, _, signature = signed.partition(".")
    if not secrets_match(signature, sign(call.db.key, "state", payload)):
        raise _refused("was altered, or comes from another database")
    state = msgspec.json.decode(base64.urlsafe_b64decode(payload), type=RequestState)
    if state.principal != call.principal.name:
        raise _refused("belongs to another principal")
    if (state.method, state.phase, state.digest) != ("tools/call", phase, _digest(arguments)):
        raise _refused("was issued for other arguments")
    if state.expires < time.time():
        raise _refused("has expired")
    if call.db.is_spent(state.nonce):
        raise _refused("was already used")
    return state


def _digest(arguments: ToolArguments) -> str:
    return hashlib.sha256(arguments.model_dump_json().encode()).hexdigest()


def _refused(reason: str) -> RpcError:
    return RpcError(INVALID_PARAMS, f"requestState {reason}; call the tool again without it")
