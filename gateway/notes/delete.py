"""`notes_delete`: a destructive tool that asks first, and holds nothing while the person thinks.

What a server would have kept in memory is signed, and the client carries it as `requestState`.
It comes back as untrusted input (2026-07-28, basic/patterns/mrtr, "Server Requirements").
"""

import base64
import hashlib
import secrets
import time

import msgspec
from pydantic import ConfigDict

from gateway.notes.access import STATE_SECONDS, contains, secrets_match, sign
from gateway.notes.call import (
    ElicitationAnswer,
    NotesCall,
    Result,
    Title,
    ToolArguments,
    ToolError,
    WorkspaceArguments,
    ask,
    done,
)
from gateway.notes.database import Note
from gateway.protocol.errors import INVALID_PARAMS, RpcError
from gateway.protocol.jsonrpc import field, required

QUESTION = "delete_choice"
PHASE = "confirm_delete"
PREVIEW_CHARACTERS = 100


class DeleteArguments(WorkspaceArguments):
    """The arguments of `notes_delete`."""

    model_config = ConfigDict(title="Delete")

    title: Title


def delete(call: NotesCall, arguments: DeleteArguments) -> Result:
    call.need_elicitation("form")
    signed = field(call.params, "requestState", str)
    if signed is None:
        notes = _matches(call, arguments)
        return _ask(notes, issue(call, PHASE, arguments, [note.id for note in notes]))
    with call.db.transaction():
        return _finish(call, arguments, signed)


def _matches(call: NotesCall, arguments: DeleteArguments, among: list[str] | None = None) -> list[Note]:
    notes = [note for note in call.notes_in(arguments.workspace_uri) if note.title == arguments.title]
    if found := [note for note in notes if among is None or note.id in among]:
        return found
    raise ToolError(f'No note in {arguments.workspace_uri} has the title "{arguments.title}"')


def _ask(notes: list[Note], signed: str) -> Result:
    ids = [note.id for note in notes]
    titles = [f"{_preview(note)} ({note.id})" for note in notes]
    form = {
        "type": "object",
        "properties": {
            "note_id": {"type": "string", "title": "Note", "enum": ids, "enumNames": titles},
            "confirm": {"type": "boolean", "title": "Delete it for good"},
        },
        "required": ["note_id", "confirm"],
    }
    message = f'Which note titled "{notes[0].title}" should be deleted?'
    params = {"mode": "form", "message": message, "requestedSchema": form}
    return ask(QUESTION, "elicitation/create", params) | {"requestState": signed}


def _preview(note: Note) -> str:
    text = " ".join(note.body.split()) or "Empty"
    return text if len(text) <= PREVIEW_CHARACTERS else text[:PREVIEW_CHARACTERS] + "…"


def _finish(call: NotesCall, arguments: DeleteArguments, signed: str) -> Result:
    """Act on the answer. An exception rolls the transaction back, so the `requestState` stays usable."""
    state = verify(call, PHASE, arguments, signed)
    answer = call.answer(QUESTION, ElicitationAnswer)
    if answer is None:
        return _ask(_matches(call, arguments, among=state.candidates), signed)
    if answer.action == "cancel":
        return done("Nothing was deleted: the question was dismissed.", deleted=None, reason="dismissed")
    call.db.spend(state.nonce, state.expires)
    note_id = _confirmed_id(answer, state.candidates)
    if note_id is None:
        return done("Nothing was deleted: the person declined.", deleted=None, reason="declined")

    # The signature proves what was asked, not that it is still true.
    folder = call.authorize(arguments.workspace_uri)
    note = call.db.note(note_id)
    if note is None or note.title != arguments.title or not contains(folder, note.location):
        raise ToolError(f"Nothing was deleted: {note_id} has since been moved, renamed or deleted")
    call.db.delete(note_id)
    return done(f"Deleted {note_id}.", deleted=note_id)


def _confirmed_id(answer: ElicitationAnswer, candidates: list[str]) -> str | None:
    if answer.action == "decline":
        return None
    content = answer.content or {}  # Missing content is never consent.
    note_id, confirm = required(content, "note_id", str), required(content, "confirm", bool)
    if note_id not in candidates:
        raise RpcError(INVALID_PARAMS, f"note_id must be one of {', '.join(candidates)}")
    return note_id if confirm else None


class RequestState(msgspec.Struct):
    """The content of a `requestState`: who was asked what, and until when the answer counts."""

    principal: str
    method: str
    phase: str
    digest: str
    candidates: list[str]
    expires: int
    nonce: str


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
