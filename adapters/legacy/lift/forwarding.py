"""LEGACY: taking a retry to its parked call in another process, or on a server from before a reload."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, Protocol

import msgspec

from adapters.legacy.lift.parked import BadHandle, ClientRetry, ParkedCalls, address_in
from gateway.background import BackgroundTasks
from gateway.front.failures import explain
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import Notification, Response, encode
from gateway.store.base import Store, StoreError, StoreFull
from gateway.upstream.seam import Notify, OutcomeUnknown, UpstreamFault

ALIVE_SECONDS = 2
"""The process that runs a forwarded retry says this often that it is alive."""
WAITING_NOTIFICATIONS = 256
"""The most notifications that wait for a slow client. Further ones are dropped."""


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
    """Sends a retry to whoever has parked its call, and runs the retries that come for `parked`."""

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
