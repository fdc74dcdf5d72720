"""LEGACY: a call while this process runs it, holds its stream or keeps its timer.

The record (record.py) says what all processes agree on. The driver's state says what this one is doing:

    running    the backend serves the call, in a task here
    asking     the backend has returned a question, which is being saved
    finishing  the backend has returned the response, which is being saved
    waiting    the client has been asked
    watching   another process runs the call, or its record has yet to be read
    done       the call has ended

    running --> done                  a plain call, which never gets a record
    running --> finishing --> done    a call that has streamed or asked
    running --> asking --> waiting    then running (last answer here), watching (elsewhere) or done
    any     --> done                  cancelled, failed or expired, here or elsewhere

`_run` and `_claim` make the moves that the backend causes, and `_follow_record` all others.
"""

import asyncio
import secrets
from contextlib import suppress
from time import time
from typing import Literal, Self

from msgspec import Raw, Struct

from adapters.legacy.calls import record as steps
from adapters.legacy.calls.call import CallHost
from adapters.legacy.calls.channel import ReplyChannel
from adapters.legacy.calls.record import CallRecord, Lease, NeedsAnswers, Work
from adapters.legacy.calls.stored import StoredCall, Transition
from gateway.front.auth.gate import is_same_user
from gateway.front.failures import explain, internal
from gateway.protocol.faults import Cause, Outcome
from gateway.protocol.jsonrpc import Fields, Id, Message, Response, encode_response, raw
from gateway.protocol.rounds import ROOTS
from gateway.store.base import StoreError, StoreFull
from gateway.telemetry.causes import after_answers, with_id
from gateway.telemetry.report import outcome_of
from gateway.upstream.seam import Caller, Challenge

State = Literal["running", "asking", "finishing", "waiting", "watching", "done"]

_OURS = ("running", "asking", "finishing")
"""The states in which this process holds the lease on the record, whose phase is then `sending`."""
STORED_PROGRESS = 32
"""How many progress messages of a call are stored for replay, with one more for each second that it runs."""


class CallDriver(Struct, eq=False):
    """Moves one call through its states. Others may read its public fields, and write none.

    As a context manager it stays in its session for the block, even with nothing to do.
    """

    _host: CallHost
    name: str
    _state: State
    _caller: Caller
    _request_id: Id = ""
    method: str = ""
    params: Fields | None = None
    _channel: ReplyChannel | None = None
    _runner: str = ""
    """The name under which this process holds the lease."""
    tool: str | None = None
    relayed_to: str = ""
    cause: Cause | None = None
    work: Work | None = None
    claimed: CallRecord | None = None
    open_question: Id | None = None
    """A relayed server's question, for as long as this process has seen no answer to it."""
    _action: Raw | None = None
    """What the client did with a relayed server's last form."""
    _features: tuple[str, ...] = ()
    _waited_seconds: float = 0
    _began: float = 0
    """When the call last began to run here."""
    _stored: StoredCall | None = None
    _task: asyncio.Task[None] | None = None
    _timer: asyncio.TimerHandle | None = None
    _holders: int = 0
    _stored_progress: int = 0

    @classmethod
    def start(
        cls, host: CallHost, id: Id, method: str, params: Fields | None, caller: Caller, channel: ReplyChannel
    ) -> Self:
        name = _new_name()
        self = cls(host, name, "running", caller, id, method, params, channel, name)
        self._launch()
        return self

    @classmethod
    def watch(cls, host: CallHost, name: str) -> Self:
        """A driver for a call that only the store may know of."""
        return cls(host, name, "watching", host.caller, _stored=StoredCall(host, name, None))

    def __repr__(self) -> str:
        """A call holds arguments and answers, which must reach no log."""
        return f"CallDriver({self.name}, {self._state})"

    def __enter__(self) -> Self:
        self._holders += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._let_go()

    def _let_go(self) -> None:
        self._holders -= 1
        self._keep_or_release()

    # What the backend sees: `Call`.

    @property
    def caller(self) -> Caller:
        """The request's caller, with its user's newest token. Any token may poll a task."""
        own, newest = self._caller, self._host.caller
        if own.credential == newest.credential:
            return own
        return newest if is_same_user(own, newest) or (self.work and self.work.task_id) else own

    @property
    def request_id(self) -> Id:
        return self._request_id

    @property
    def can_ask(self) -> bool:
        return self._channel is None or self._channel.can_ask

    async def emit(self, *messages: bytes) -> None:
        """With no messages, this only begins the stream and renews the lease."""
        if self._stored is None and not (self._channel and self._channel.resumable):
            if self._channel:
                await self._channel.send([(None, message) for message in messages])
        elif self._state == "running":
            lease = self._lease(self._runner)
            await self._apply(
                lambda record: steps.emit(record, list(messages), lease), until=self._store_deadline
            )

    async def emit_progress(self, message: bytes) -> None:
        if self._stored is None or self._stored_progress < STORED_PROGRESS + self.running_seconds:
            self._stored_progress += 1
            await self.emit(message)
        elif self._channel and self._state == "running":
            await self._channel.send([(None, message)])

    def keep(self, work: Work) -> None:
        self.work = work

    def note_tool(self, tool: str | None) -> None:
        self.tool = tool

    def note_relayed(self, side: str) -> None:
        self.relayed_to, self.work = side, None

    def note_feature(self, feature: str) -> None:
        self._features += (feature,)

    def note_question(self, id: Id | None) -> None:
        self.open_question = id

    def note_answer(self, result: Fields) -> None:
        self.open_question = None
        self._action = raw({"action": result["action"]}) if "action" in result else None

    def note_wait(self, seconds: float) -> None:
        self._waited_seconds += seconds

    # What the session asks.

    @property
    def is_waiting(self) -> bool:
        return self._state == "waiting"

    @property
    def has_stream(self) -> bool:
        return self._channel is not None

    @property
    def waits_for_person(self) -> bool:
        record = self._record
        return record is not None and any(p.question.method != ROOTS for p in record.prompts.values())

    @property
    def running_seconds(self) -> float:
        return time() - self._began if self._state == "running" else 0

    @property
    def can_move(self) -> bool:
        """Whether another process could finish the call, and its client could follow."""
        stored = self._stored
        if stored is None or not stored.is_shared or self._state == "running":
            return False
        # During a save, the client may have no event id yet.
        return self._channel is None or (self._channel.resumable and not stored.is_busy)

    def is_open_as(self, request_id: object) -> bool:
        return self._state != "done" and self.method != "" and self._request_id == request_id

    def prompt_key(self, id: object) -> str | None:
        """The server's key for the open prompt that has this id."""
        prompt = self._record.prompts.get(str(id)) if self._record else None
        return prompt.key if prompt else None

    # What happens to a call.

    async def answer(self, message: Message, caller: Caller, seconds: float) -> None:
        """Take the client's answer to a prompt, trying a store that is down for `seconds`.

        Then the client is told on the call's stream if that is here. Otherwise this raises `StoreError`.
        """
        runner = _new_name()
        try:
            await self._apply(
                lambda record: steps.answer(record, message, self._lease(runner), time()),
                essential=True,
                until=time() + seconds,
                claim=(runner, caller),
            )
        except StoreError as problem:
            if self._channel is None:
                raise
            if self._record and message.id in self._record.prompts:
                await self._give_up(problem)

    async def cancel(self) -> None:
        await self._cut_short(lambda record: steps.cancel(record, time()))

    async def fail(self, response: Response, outcome: Outcome = "failed") -> None:
        await self._cut_short(lambda record: steps.conclude(record, response, outcome, time()))

    async def refresh(self) -> None:
        """Catch up with what another process did. If the store is down, the timer will try again."""
        if self._stored:
            with suppress(StoreError):
                await self._stored.refresh()
            await self._settle()

    async def resume(self, channel: ReplyChannel, after: int) -> bool:
        """Continue on a new stream, after the event with that number. False if nothing is left to come."""
        if not self._stored or not await self._stored.rewind(after) or not (record := self._record):
            return False
        is_over = record.phase == "done" and (after >= record.events or record.outcome == "cancelled")
        if not is_over:
            previous, self._channel = self._channel, channel
            if previous:
                self._host.spawn(previous.finish(None))
        await self._settle()
        return not is_over

    def detach(self, channel: ReplyChannel) -> None:
        """A lost stream is no cancellation (2025-11-25, basic/transports)."""
        if self._channel is channel:
            self._channel = None
            self._keep_or_release()

    def hand_over(self) -> None:
        """End the stream, so that the client resumes it at another process."""
        channel, self._channel = self._channel, None
        self._keep_or_release()
        if channel:
            self._host.spawn(channel.finish(None))

    # Running the backend.

    def _launch(self) -> None:
        self._began = time()
        self._task = self._host.loop.create_task(self._run())

    def _claim(self, record: CallRecord, runner: str, caller: Caller) -> None:
        self._state, self._runner, self._caller = "running", runner, caller
        self.claimed, self.work = record, record.work
        self._launch()

    async def _run(self) -> None:
        runner = self._runner
        try:
            served = await self._host.serve(self)
            if isinstance(served, NeedsAnswers):
                self._state = "asking"
                return await self._ask(served, runner)
            result = after_answers(self._action, served)
            outcome = outcome_of(result)
        except Exception as problem:
            result, outcome = explain(problem, self.method)
            if self._state == "asking":
                self._host.abandon(self)
            if isinstance(problem, Challenge) and self._channel and self._channel.challenge(problem):
                self._channel = None
        if self._stored:
            self._state = "finishing"
            return await self._apply(
                lambda record: steps.finish(record, result, outcome, runner, time()),
                until=self._store_deadline,
            )
        if outcome != "ok":
            result = with_id(result)
            self.cause = result.cause
        self._report(outcome, time() - self._began)
        channel, self._channel, self._task, self._state = self._channel, None, None, "done"
        self._host.release(self)
        if channel:
            await channel.finish((None, encode_response(self._request_id, result)))
        return None

    async def _ask(self, asked: NeedsAnswers, runner: str) -> None:
        ids = [f"{self.name}-{secrets.token_hex(8)}" for _ in asked.prompts]
        self.params = self.claimed = None
        await self._apply(
            lambda record: steps.ask(record, asked, ids, runner, time()),
            essential=True,
            until=self._store_deadline,
        )

    # Changing the record.

    @property
    def _record(self) -> CallRecord | None:
        return self._stored.record if self._stored else None

    @property
    def _store_deadline(self) -> float:
        """Until when a failing store is tried: with the stream elsewhere, nothing else reaches the client."""
        record = self._record if self._channel is None and self._host.is_shared else None
        return record.deadline if record else 0

    def _lease(self, runner: str) -> Lease:
        return Lease(runner, time() + self._host.limits.lease_seconds)

    def _first_record(self) -> CallRecord:
        lease = self._lease(self._runner)
        return CallRecord(
            steps.FORMAT,
            self._request_id,
            self.method,
            "sending",
            self._began,
            lease.until,
            lease.runner,
            self.tool,
        )

    async def _cut_short(self, transition: Transition) -> None:
        """A plain call is known to no other process, so its end is not stored."""
        if self._state != "done":
            self._stored = self._stored or StoredCall(self._host, self.name, self._first_record(), False)
            await self._apply(transition)

    async def _give_up(self, problem: StoreError) -> None:
        """Another process may have claimed the call meanwhile. A store that is only full can still tell."""
        outcome = "the outcome is unknown"
        if isinstance(problem, StoreFull) and self._stored:
            with suppress(StoreError):
                await self._stored.refresh()
                if self._record and self._record.phase == "waiting":
                    outcome = "no answer was sent to the server, so the call was not run"
        await self.fail(
            internal(f"The gateway's session store failed: {problem}; {outcome}", remedy=problem.cause.remedy)
        )

    async def _apply(
        self,
        transition: Transition,
        essential: bool = False,
        until: float = 0,
        claim: tuple[str, Caller] | None = None,
    ) -> None:
        """Change the record, report a call that this ends, and tell the client.

        `essential` and `until` are those of `StoredCall.apply`. `claim` is a runner and its caller: if the
        transition gives the call to that runner, it runs here.
        """
        stored = self._stored = self._stored or StoredCall(self._host, self.name, self._first_record())
        self._holders += 1
        try:
            before = await stored.apply(transition, essential, until, may_claim=claim is not None)
        finally:
            self._holders -= 1
        if record := stored.record:
            self._request_id, self.method, self.tool = record.request_id, record.method, record.tool
            if before and record.outcome:
                self._features = tuple({*self._features, *record.features})
                self.cause = (
                    Cause(record.cause, record.remedy, record.quoted, id=record.error_id)
                    if record.cause
                    else None
                )
                self._report(record.outcome, record.server_seconds, record.person_seconds)
                if before.phase == "waiting":
                    self.work = before.work
                    self._host.abandon(self)
                if stored.left_prompt_behind:
                    self._holders += 1
                    self._host.spawn(self._withdraw_from_store(stored))
            # The record, not the reply to a save, says who won: a save may fail and still have happened.
            if claim and steps.is_run_by(record, claim[0]):
                self._claim(record, *claim)
        await self._settle()

    async def _withdraw_from_store(self, stored: StoredCall) -> None:
        """Until the store knows that the call has ended, this driver stays, to turn away late answers."""
        try:
            await stored.withdraw_prompt()
        finally:
            self._let_go()

    def _report(self, outcome: Outcome, server_seconds: float, person_seconds: float = 0) -> None:
        waited = self._waited_seconds
        self._host.report(
            self, outcome, max(server_seconds - waited, 0), person_seconds + waited, self._features
        )

    # Following the record.

    def _follow_record(self, record: CallRecord) -> None:
        self._request_id, self.method = record.request_id, record.method
        if record.phase == "done":
            if self._state == "running" and self._task:
                self._task.cancel()
            if self._state in ("running", "asking"):
                self._host.abandon(self)
            self._state, self._task = "done", None
        elif record.phase == "waiting":
            self._state = "waiting"
        elif self._state not in _OURS or record.runner != self._runner:
            self._state = "watching"

    async def _settle(self) -> None:
        """Bring the state, the timer and the client in line with the record."""
        stored, channel = self._stored, self._channel
        record, messages = (stored.record, stored.take_unsent()) if stored else (None, [])
        if record:
            self._follow_record(record)
        if is_done := self._state == "done":
            self._channel = None
        self._keep_or_release()
        if channel is None:
            return
        has_response = is_done and record and record.outcome != "cancelled" and messages
        response = messages.pop() if has_response else None
        try:
            if messages:
                await channel.send(messages)
        except asyncio.CancelledError:
            # The call has let go of its channel, so nobody else would end it.
            if is_done:
                self._host.spawn(channel.finish(response))
            raise
        if is_done:
            await channel.finish(response)

    def _keep_or_release(self) -> None:
        """Set the timer while this process has a part in the call, and leave the session once it has none."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        keeps_deadline = self._state == "waiting" and not (self._host.is_draining and self.can_move)
        if not (self._state == "running" or self._channel or keeps_deadline):
            if not self._holders:
                self._host.release(self)
        elif self._stored and (delay := self._timer_delay(self._stored)) is not None:
            self._timer = self._host.loop.call_later(
                max(delay, 0.01), lambda: self._host.spawn(self._on_timer())
            )

    def _timer_delay(self, stored: StoredCall) -> float | None:
        # Only other processes look at a lease, so in a private store it needs no renewal.
        if stored.record is None or (self._state == "running" and not stored.is_shared):
            return None
        left = stored.record.deadline - time()
        if self._state == "running":
            return left - self._host.limits.lease_seconds * 2 / 3
        tick = self._host.tick_seconds if self._state == "waiting" else None
        return left if tick is None else min(left, tick)

    async def _on_timer(self) -> None:
        record = self._record
        if self._state == "running":
            await self.emit()
        elif record and time() < record.deadline:
            if self._host.tick_seconds is not None:
                with suppress(StoreError):
                    await self._apply(steps.tick, essential=True)
            await self._settle()
        else:
            await self._expire()

    async def _expire(self) -> None:
        """A fallback answer claims the call, which on a shared store must never be done here alone."""
        runner = _new_name()
        try:
            await self._apply(
                lambda record: steps.expire(record, self._lease(runner), time()),
                essential=self._host.is_shared,
                claim=(runner, self._caller),
            )
        except StoreError as problem:
            await self._give_up(problem)


def _new_name() -> str:
    """Whoever has the session and this name can replay the call, so it must not be guessable."""
    return secrets.token_hex(12)
