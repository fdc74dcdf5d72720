"""A parked call and its transitions, without I/O. A transition gives None where it does not apply.

client ─▶ person ─▶ answered ─▶ collected ─▶ finished, or the server's next round
"""

import hashlib
import secrets
import time
from functools import lru_cache
from typing import Literal

from msgspec import Raw, Struct, field
from msgspec.structs import replace

from gateway.ask.capabilities import InputRound
from gateway.protocol.jsonrpc import Fields, encode, raw
from gateway.protocol.rounds import first_params, with_answers
from gateway.upstream.seam import Caller, Owner, owner_of

COLLECT_SECONDS = 300

MESSAGE_CHARACTERS = 160
"""How much of an answered question is kept, for the page to say what became of it."""

Way = Literal["browser", "link", "app", "chat"]
Outcome = Literal["done", "failed", "unknown"]
Action = Literal["accept", "decline", "cancel"]
Stage = Literal["client", "person", "answered", "collected", "finished", "withdrawn", "no_browser"]
"""
- `client`: the client is answering its own part of the round, such as roots
- `person`: the first entry of `for_person` waits for an answer
- `answered`: the round waits for a call to collect it
- `collected`: a call is sending the answers to the server
- `no_browser`: withdrawn because its page could not be opened
"""


class Answered(Struct, frozen=True):
    """What the person did with one question. It holds none of their values."""

    number: int
    message: str
    action: Action
    click: str = ""
    """A digest of the posted form, by which a second click on the same button is known."""


class ParkedCall(Struct, frozen=True, omit_defaults=True):
    """A call whose round waits for answers. It is stored, so it holds no token."""

    id: str
    """The id may be all that it takes to answer the question, so it is never logged."""
    scope: str
    call: str
    mode: Way
    server: str
    """Its mount or host."""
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
    is_handed_over: bool = field(default=False, name="has_tab")
    """The client has been told how the person can get to this round, or its page is still open."""
    mount: str = ""
    title: str = ""
    """What the server calls itself."""
    account: str = ""
    needs_sign_in: bool = False
    """The page is only for someone who proves to be `principal`."""
    secret: str = ""
    """What an app's view must present. The model never gets it."""
    task_id: str | None = None
    """The server's task, if the questions are a task's. `task_keys` are those that it has asked."""
    task_keys: tuple[str, ...] = ()
    history: tuple[Answered, ...] = ()
    sent: int = 0
    """The number of the last answer that has gone to the server."""
    outcome: Outcome | None = None

    @property
    def is_open(self) -> bool:
        return self.stage in ("client", "person", "answered")

    @property
    def has_ended(self) -> bool:
        return not self.is_open and self.stage != "collected"

    @property
    def question(self) -> Raw:
        return next(iter(self.for_person.values()))

    @property
    def retry_params(self) -> Fields:
        return with_answers(self.params, None, self.answers)

    def is_for(self, caller: Caller, way: Way) -> bool:
        """A question is answered only by its caller, and in the way that it was asked."""
        return self.mode == way and self.scope == scope_of(owner_of(caller))


@lru_cache(4096)
def scope_of(owner: Owner | None) -> str:
    """Where a caller's records are in the store, in the place of a session's id."""
    return "ask:" + hashlib.sha256(encode(owner)).hexdigest()


def begin_round(parked: ParkedCall, round: InputRound, seconds: float) -> ParkedCall:
    for_client, for_person = round.for_client, round.for_person
    return replace(
        parked,
        stage="person" if for_person and not for_client else "client",
        expires=time.time() + seconds,
        params=with_answers(first_params(parked.params), round.state, {}),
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


def take_answer(parked: ParkedCall, given: Answered, content: object) -> ParkedCall | None:
    if parked.stage != "person" or parked.number != given.number:
        return None
    (key, _), *rest = parked.for_person.items()
    answer = {"action": given.action} | ({} if content is None else {"content": content})
    if len(given.message) > MESSAGE_CHARACTERS:
        given = replace(given, message=given.message[:MESSAGE_CHARACTERS] + "…")
    return _moved_on(
        replace(
            parked,
            for_person=dict(rest),
            answers={**parked.answers, key: raw(answer)},
            number=parked.number + 1,
            history=(*parked.history, given),
        )
    )


def hand_over(parked: ParkedCall) -> ParkedCall | None:
    return replace(parked, is_handed_over=True) if parked.stage == "person" else None


def collect(parked: ParkedCall, seconds: float) -> ParkedCall | None:
    if parked.stage != "answered":
        return None
    return replace(parked, stage="collected", expires=time.time() + seconds, sent=parked.number - 1)


def end(
    parked: ParkedCall, stage: Stage, only_from: Stage | None = None, outcome: Outcome | None = None
) -> ParkedCall | None:
    """End the call, and drop its arguments and answers. The rest lets the page say how it ended."""
    if not (parked.stage == only_from if only_from else parked.is_open):
        return None
    return replace(parked, stage=stage, outcome=outcome, params={}, for_client={}, for_person={}, answers={})


def _moved_on(parked: ParkedCall) -> ParkedCall:
    if parked.for_person:
        return replace(parked, stage="person")
    return replace(parked, stage="answered", expires=min(parked.expires, time.time() + COLLECT_SECONDS))
