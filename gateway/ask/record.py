"""A parked call and its transitions, without I/O. A transition gives None where it does not apply.

client ─▶ person ─▶ answered ─▶ collected ─▶ finished, or the server's next round
"""

import hashlib
import secrets
import time
from typing import Literal

from msgspec import Raw, Struct
from msgspec.structs import replace

from gateway.protocol.jsonrpc import Fields, encode, raw
from gateway.protocol.rounds import first_params, with_answers
from gateway.settings.models import AskMode
from gateway.upstream.context import owner_of
from gateway.upstream.seam import Caller

COLLECT_SECONDS = 300

Action = Literal["accept", "decline", "cancel"]
Stage = Literal["client", "person", "answered", "collected", "finished", "withdrawn", "no_browser"]
"""
- `client`: the client is answering its own part of the round, such as roots
- `person`: the first entry of `for_person` waits for an answer
- `answered`: the round waits for a call to collect it
- `collected`: a call is sending the answers to the server
- `no_browser`: withdrawn because its page could not be opened
"""


class ParkedCall(Struct, frozen=True, omit_defaults=True):
    """A call whose round waits for answers. It is stored, so it holds no token."""

    id: str
    """Whoever knows the id can answer the question, so it is never logged."""
    scope: str
    call: str
    mode: AskMode
    server: str
    principal: str | None
    method: str
    name: str
    stage: Stage = "collected"
    expires: float = 0
    params: Fields = {}
    """The first call's bytes, to which servers bind their state, and the newest `requestState`."""
    for_client: Fields = {}
    for_person: Fields = {}
    answers: Fields = {}
    ticket: str = ""
    """Stands for this round in the `requestState` that the client gets."""
    number: int = 1
    """Counts the person's questions over all rounds, so that a late answer cannot fit the next one."""
    rounds: int = 0
    last_action: Action | None = None
    has_tab: bool = False

    @property
    def is_open(self) -> bool:
        return self.stage in ("client", "person", "answered")

    @property
    def question(self) -> Raw:
        return next(iter(self.for_person.values()))

    @property
    def retry_params(self) -> Fields:
        return with_answers(self.params, None, self.answers)


def scope_of(caller: Caller) -> str:
    """Where a caller's records are in the store, in the place of a session's id."""
    return "ask:" + hashlib.sha256(encode(owner_of(caller))).hexdigest()


def begin_round(
    parked: ParkedCall, state: Raw | None, for_client: Fields, for_person: Fields, seconds: float
) -> ParkedCall:
    return replace(
        parked,
        stage="person" if for_person and not for_client else "client",
        expires=time.time() + seconds,
        params=with_answers(first_params(parked.params), state, {}),
        for_client=for_client,
        for_person=for_person,
        answers={},
        ticket=secrets.token_hex(16),
        rounds=parked.rounds + bool(for_person),
    )


def take_from_client(parked: ParkedCall, ticket: str, responses: Fields) -> ParkedCall | None:
    if parked.stage != "client" or parked.ticket != ticket:
        return None
    # Only what the client was asked counts: it must not answer for the person.
    answers = {key: value for key, value in responses.items() if key in parked.for_client}
    return _moved_on(replace(parked, for_client={}, answers=answers))


def take_answer(parked: ParkedCall, number: int, action: Action, content: object) -> ParkedCall | None:
    if parked.stage != "person" or parked.number != number:
        return None
    (key, _), *rest = parked.for_person.items()
    answer = {"action": action} if content is None else {"action": action, "content": content}
    answers = {**parked.answers, key: raw(answer)}
    return _moved_on(
        replace(parked, for_person=dict(rest), answers=answers, number=number + 1, last_action=action)
    )


def give_tab(parked: ParkedCall) -> ParkedCall | None:
    return replace(parked, has_tab=True) if parked.stage == "person" and not parked.has_tab else None


def collect(parked: ParkedCall, seconds: float) -> ParkedCall | None:
    if parked.stage != "answered":
        return None
    return replace(parked, stage="collected", expires=time.time() + seconds)


def end(parked: ParkedCall, stage: Stage, only_from: Stage | None = None) -> ParkedCall | None:
    """End the call, and drop its arguments and answers. The rest lets the page say how it ended."""
    if only_from not in (None, parked.stage):
        return None
    return replace(parked, stage=stage, params={}, for_client={}, for_person={}, answers={})


def _moved_on(parked: ParkedCall) -> ParkedCall:
    if parked.for_person:
        return replace(parked, stage="person")
    return replace(parked, stage="answered", expires=min(parked.expires, time.time() + COLLECT_SECONDS))
