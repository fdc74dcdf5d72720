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

BEAT_SECONDS = 2
"""The process that runs a forwarded retry says this often that it is alive."""
WAITING_NOTIFICATIONS = 256
"""The most notifications that wait for a slow client. Further ones are dropped."""


class PostOffice(Protocol):
    """Where a process gets the notes that others send with `Store.signal`, by their address."""

    @property
    def store(self) -> Store: ...

    @property
    def mailboxes(self) -> dict[str, Callable[[bytes], object]]: ...


class _Letter(msgspec.Struct, omit_defaults=True):
    """One note about one forwarded retry. `retry` and `cancel` go to the call, and the rest come back."""

    kind: Literal["retry", "cancel", "alive", "notification", "response", "refusal"]
    ticket: str
    sender: str = ""
    retry: ClientRetry | None = None
    notification: Notification | None = None
    response: Response | None = None


class RetryForwarder:
    """Sends a retry to whoever has parked its call, and runs the retries that come for `parked`."""

    def __init__(self, parked: ParkedCalls, post: PostOffice, store_seconds: float) -> None:
        self._parked = parked
        self._post = post
        self._patience = store_seconds + BEAT_SECONDS
        self._awaited: dict[str, asyncio.Queue[_Letter]] = {}
        self._served: dict[str, asyncio.Task[None]] = {}
        self._tasks = BackgroundTasks((StoreError,))

    def open_mailbox(self) -> None:
        self._post.mailboxes[self._parked.address] = self._receive

    async def forward(self, retry: ClientRetry, notify: Notify) -> Response:
        owner, ticket = address_in(retry.handle), secrets.token_hex(8)
        if len(owner) != len(self._parked.address) or not (
            self._post.store.shared or owner in self._post.mailboxes
        ):
            raise BadHandle
        if owner not in self._post.mailboxes and (outage := self._post.store.problem()):
            raise StoreError(outage)
        self.open_mailbox()
        letters = self._awaited[ticket] = asyncio.Queue()
        try:
            await self._hand_over(owner, _Letter("retry", ticket, self._parked.address, retry))
            return await self._follow(letters, notify)
        except (asyncio.CancelledError, OutcomeUnknown):
            self._tasks.spawn(self._send(owner, _Letter("cancel", ticket)))
            raise
        finally:
            del self._awaited[ticket]

    async def close(self) -> None:
        self._post.mailboxes.pop(self._parked.address, None)
        await self._tasks.close(BEAT_SECONDS)

    async def _hand_over(self, owner: str, letter: _Letter) -> None:
        try:
            await self._send(owner, letter)
        except StoreFull:
            raise
        except StoreError as problem:  # The write may still happen.
            raise OutcomeUnknown(f"The answer was on its way to another process. {problem}") from None

    async def _follow(self, letters: asyncio.Queue[_Letter], notify: Notify) -> Response:
        while True:
            try:
                async with asyncio.timeout(self._patience):
                    letter = await letters.get()
            except TimeoutError:
                # Even if it has never answered, it may only be slow, and read the retry later.
                raise OutcomeUnknown("The process that holds the call does not answer") from None
            if letter.notification:
                await notify(letter.notification)
            elif letter.response:
                if letter.kind == "refusal" and (refusal := letter.response.error):
                    raise RpcError(refusal.code, refusal.message)
                return letter.response

    def _receive(self, data: bytes) -> None:
        with suppress(msgspec.DecodeError):
            letter = msgspec.json.decode(data, type=_Letter)
            if letter.retry:
                self._served[letter.ticket] = task = self._tasks.spawn(self._serve(letter, letter.retry))
                task.add_done_callback(lambda _: self._served.pop(letter.ticket, None))
            elif letter.kind == "cancel":
                if served := self._served.get(letter.ticket):
                    served.cancel()
            elif (letters := self._awaited.get(letter.ticket)) and (
                letter.response or letters.qsize() < WAITING_NOTIFICATIONS
            ):
                letters.put_nowait(letter)

    async def _serve(self, letter: _Letter, retry: ClientRetry) -> None:
        async def notify(notification: Notification) -> None:
            with suppress(StoreError):
                await self._send(letter.sender, _Letter("notification", ticket, notification=notification))

        ticket = letter.ticket
        beating = self._tasks.spawn(self._beat(letter))
        try:
            ending = _Letter("response", ticket, response=await self._parked.resume(retry, None, notify))
        except (RpcError, UpstreamFault) as failure:
            is_own = isinstance(failure, RpcError)
            ending = _Letter("refusal" if is_own else "response", ticket, response=explain(failure)[0])
        finally:
            beating.cancel()
        await self._send(letter.sender, ending)

    async def _beat(self, letter: _Letter) -> None:
        while True:
            with suppress(StoreError):
                await self._send(letter.sender, _Letter("alive", letter.ticket))
            await asyncio.sleep(BEAT_SECONDS)

    async def _send(self, address: str, letter: _Letter) -> None:
        if deliver := self._post.mailboxes.get(address):
            deliver(encode(letter))
        else:
            await self._post.store.signal(address, b"post " + encode(letter))
