"""LEGACY: calls that wait for their client's retry, in any process (2026-07-28, basic/patterns/mrtr)."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, Protocol

import msgspec

from adapters.legacy.lift.call import LiftedCall
from adapters.legacy.lift.pool import NoRoom
from gateway.background import BackgroundTasks, Usage, is_set_within
from gateway.front.failures import explain
from gateway.protocol.errors import INTERNAL_ERROR, INVALID_PARAMS, RpcError
from gateway.protocol.jsonrpc import Fields, Notification, Response, encode, fields
from gateway.protocol.rounds import fingerprint
from gateway.quota import Hold
from gateway.store.base import Store, StoreError, StoreFull
from gateway.upstream.rounds import HELD_PREFIX
from gateway.upstream.seam import Caller, Notify, NotSent, OutcomeUnknown, Request, UpstreamFault

GATHER_SECONDS = 0.01
"""Questions that a server sends together come within this time, and share a round."""

ALIVE_SECONDS = 2
"""The process that runs a forwarded retry says this often that it is alive."""
WAITING_NOTIFICATIONS = 256
"""The most notifications that wait for a slow client. Further ones are dropped."""


class BadHandle(RpcError):
    """One refusal for every cause, so that it tells nothing of other people's calls."""

    def __init__(self) -> None:
        super().__init__(
            INVALID_PARAMS,
            "The requestState belongs to no waiting call with this caller and these arguments. "
            "It may have been used, have expired, or have been lost in a restart",
        )


class ClientRetry(msgspec.Struct):
    """All that a parked call needs of the request that answers it. It holds no token."""

    handle: str
    binding: str
    """The `fingerprint_of` the request."""
    answers: dict[str, Fields]
    meta: Fields


def fingerprint_of(request: Request) -> str:
    """A handle is good only for the same call by the same caller."""
    return fingerprint(request.method, request.params, request.caller.mount, request.caller.owner)


def address_in(handle: str) -> str:
    """The `ParkedCalls.address` of whoever issued a handle."""
    return handle.rpartition(".")[0]


@dataclass(slots=True)
class _RunningCall:
    """A call in a task of its own, which outlasts each round."""

    call: LiftedCall
    task: asyncio.Task[Response | UpstreamFault | RpcError]
    binding: str = ""


class ParkedCalls:
    """Runs the calls that can be asked, and keeps each for `seconds` while its client finds the answers.

    A handle is random, and good for one retry. `usage` counts the calls, which keep their server open.
    """

    def __init__(self, seconds: float, usage: Usage) -> None:
        self.address = HELD_PREFIX + secrets.token_hex(8)
        self._usage = usage
        self._parked: dict[str, tuple[_RunningCall, asyncio.TimerHandle]] = {}
        """By its handle, each call with the timer that ends it."""
        self._seconds = seconds
        self._tasks = BackgroundTasks()

    async def begin(self, call: LiftedCall) -> Response:
        account, size = call.request.caller.account, sum(map(len, call.request.params.values()))
        hold = Hold(account)  # The call keeps its arguments after their request has gone.
        if not hold.cover(size):
            raise NoRoom(INTERNAL_ERROR, f"{account.budget.refusal}; the call was not run")
        task = self._tasks.spawn(self._run(call))
        task.add_done_callback(lambda _: hold.release())
        task.add_done_callback(lambda _: call.asked.set())
        return await self._follow(_RunningCall(call, task))

    async def resume(self, retry: ClientRetry, caller: Caller | None, notify: Notify) -> Response:
        """Run a parked call's next round. Without `caller`, it goes on with the credentials that it has."""
        running, _ = self._parked.get(retry.handle, (None, None))
        if running is None or running.binding != retry.binding:
            raise BadHandle
        running.call.check(retry.answers)
        self._unpark(retry.handle)
        try:
            await running.call.resume(retry.answers, retry.meta, caller, notify)
            return await self._follow(running)
        except BaseException as problem:
            running.task.cancel()
            if isinstance(problem, NotSent):  # A status stops the retry, as the handle is spent.
                problem.status = problem.status or 502
            raise

    async def close(self) -> None:
        for handle in list(self._parked):
            self._unpark(handle)
        await self._tasks.close()

    async def _run(self, call: LiftedCall) -> Response | UpstreamFault | RpcError:
        """Run the call. A failure is returned and not raised, since between rounds nobody awaits it."""
        with self._usage:
            try:
                return await call.run()
            except (UpstreamFault, RpcError) as failure:
                return failure

    async def _follow(self, running: _RunningCall) -> Response:
        """One round: up to the call's end, or its next questions."""
        call, task = running.call, running.task
        try:
            while not task.done():
                call.asked.clear()
                if not call.input_requests():
                    await call.asked.wait()
                elif await is_set_within(call.asked, GATHER_SECONDS):
                    continue
                elif not task.done() and (requests := call.input_requests()):
                    handle = self._park(running)
                    return Response(
                        fields(resultType="input_required", inputRequests=requests, requestState=handle)
                    )
        except BaseException:
            task.cancel()
            raise
        finally:
            call.notify = None
        ending = OutcomeUnknown("The gateway is shutting down") if task.cancelled() else task.result()
        if isinstance(ending, Exception):
            raise ending
        return ending

    def _park(self, running: _RunningCall) -> str:
        running.binding = running.binding or fingerprint_of(running.call.request)
        handle = f"{self.address}.{secrets.token_hex(16)}"
        timer = asyncio.get_running_loop().call_later(
            self._seconds, lambda: self._unpark(handle).task.cancel()
        )
        self._parked[handle] = running, timer
        return handle

    def _unpark(self, handle: str) -> _RunningCall:
        running, timer = self._parked.pop(handle)
        timer.cancel()
        return running


class SignalRouter(Protocol):
    """Where a process gets what others send with `Store.signal`, by their address."""

    @property
    def store(self) -> Store: ...

    @property
    def mailboxes(self) -> dict[str, Callable[[bytes], object]]: ...


class _Signal(msgspec.Struct, omit_defaults=True):
    """One step of a forwarded retry. `retry` and `cancel` go to the call, and the rest come back."""

    kind: Literal["retry", "cancel", "alive", "notification", "response", "refusal"]
    ticket: str
    sender: str = ""
    retry: ClientRetry | None = None
    notification: Notification | None = None
    response: Response | None = None


class RetryForwarder:
    """Sends a retry to whoever has parked its call, and runs the retries that come for `parked`.

    That may be another process, or a server from before a reload.
    """

    def __init__(self, parked: ParkedCalls, router: SignalRouter, store_seconds: float) -> None:
        self._parked = parked
        self._router = router
        self._patience = store_seconds + ALIVE_SECONDS
        self._awaited: dict[str, asyncio.Queue[_Signal]] = {}
        self._served: dict[str, asyncio.Task[None]] = {}
        self._tasks = BackgroundTasks((StoreError,))

    def accept_signals(self) -> None:
        self._router.mailboxes[self._parked.address] = self._receive

    async def forward(self, retry: ClientRetry, notify: Notify) -> Response:
        owner, ticket = address_in(retry.handle), secrets.token_hex(8)
        if len(owner) != len(self._parked.address) or not (
            self._router.store.shared or owner in self._router.mailboxes
        ):
            raise BadHandle
        if owner not in self._router.mailboxes and (outage := self._router.store.problem()):
            raise StoreError(outage)
        self.accept_signals()
        replies = self._awaited[ticket] = asyncio.Queue()
        try:
            await self._hand_over(owner, _Signal("retry", ticket, self._parked.address, retry))
            return await self._follow(replies, notify)
        except (asyncio.CancelledError, OutcomeUnknown):
            self._tasks.spawn(self._send(owner, _Signal("cancel", ticket)))
            raise
        finally:
            del self._awaited[ticket]

    async def close(self) -> None:
        self._router.mailboxes.pop(self._parked.address, None)
        await self._tasks.close(ALIVE_SECONDS)

    async def _hand_over(self, owner: str, signal: _Signal) -> None:
        try:
            await self._send(owner, signal)
        except StoreFull:
            raise
        except StoreError as problem:  # The write may still happen.
            raise OutcomeUnknown(f"The answer was on its way to another process. {problem}") from None

    async def _follow(self, replies: asyncio.Queue[_Signal], notify: Notify) -> Response:
        while True:
            try:
                async with asyncio.timeout(self._patience):
                    signal = await replies.get()
            except TimeoutError:
                # Even if it has never answered, it may only be slow, and read the retry later.
                raise OutcomeUnknown("The process that holds the call does not answer") from None
            if signal.notification:
                await notify(signal.notification)
            elif signal.response:
                if signal.kind == "refusal" and (refusal := signal.response.error):
                    raise RpcError(refusal.code, refusal.message)
                return signal.response

    def _receive(self, data: bytes) -> None:
        with suppress(msgspec.DecodeError):
            signal = msgspec.json.decode(data, type=_Signal)
            if signal.retry:
                self._served[signal.ticket] = task = self._tasks.spawn(self._serve(signal, signal.retry))
                task.add_done_callback(lambda _: self._served.pop(signal.ticket, None))
            elif signal.kind == "cancel":
                if served := self._served.get(signal.ticket):
                    served.cancel()
            elif (replies := self._awaited.get(signal.ticket)) and (
                signal.response or replies.qsize() < WAITING_NOTIFICATIONS
            ):
                replies.put_nowait(signal)

    async def _serve(self, signal: _Signal, retry: ClientRetry) -> None:
        async def notify(notification: Notification) -> None:
            with suppress(StoreError):
                await self._send(signal.sender, _Signal("notification", ticket, notification=notification))

        ticket = signal.ticket
        keeping_alive = self._tasks.spawn(self._keep_alive(signal))
        try:
            ending = _Signal("response", ticket, response=await self._parked.resume(retry, None, notify))
        except (RpcError, UpstreamFault) as failure:
            is_own = isinstance(failure, RpcError)
            ending = _Signal("refusal" if is_own else "response", ticket, response=explain(failure)[0])
        finally:
            keeping_alive.cancel()
        await self._send(signal.sender, ending)

    async def _keep_alive(self, signal: _Signal) -> None:
        while True:
            with suppress(StoreError):
                await self._send(signal.sender, _Signal("alive", signal.ticket))
            await asyncio.sleep(ALIVE_SECONDS)

    async def _send(self, address: str, signal: _Signal) -> None:
        if deliver := self._router.mailboxes.get(address):
            deliver(encode(signal))
        else:
            await self._router.store.signal(address, b"post " + encode(signal))
