"""Task ids bound to a caller without state: clients see the server's id with a signature added."""

import asyncio
import hmac
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Literal

import msgspec

from gateway.background import BackgroundTasks
from gateway.protocol.envelope import LISTEN, result_type
from gateway.protocol.errors import INVALID_PARAMS, RpcError
from gateway.protocol.jsonrpc import Fields, Response, encode, field, raw
from gateway.store.base import Store, StoreError, change
from gateway.upstream.seam import Caller

OWNER, NAME = "eragate:keys", "tasks"
"""The record's place in the store. It is no session and has no caller, so it is never evicted."""
SYNC_SECONDS = 5
RENEW_SECONDS = 24 * 3600
KEPT_SECONDS = 30 * 24 * 3600


class _Record(msgspec.Struct):
    keys: list[bytes]
    saved_at: float
    format: Literal[1] = 1


class TaskKeys:
    """The first key signs, and any verifies. Where the settings name none, the processes share a stored one.

    There is one, unless a process had to sign before it could read the store. Its own then joins the others.
    """

    def __init__(self, *keys: bytes) -> None:
        self.keys = list(keys)
        self._store: Store | None = None
        self._is_stored = False

    @asynccontextmanager
    async def kept_in(self, store: Store, are_needed: Callable[[], bool]) -> AsyncIterator[None]:
        """Renews the record, and writes it again if the store has lost it."""

        async def keep() -> None:
            while True:
                if are_needed():
                    with suppress(StoreError):
                        await self.sync()
                await asyncio.sleep(SYNC_SECONDS)

        self._store, keeping = store, BackgroundTasks()
        keeping.spawn(keep())
        try:
            yield
        finally:
            await keeping.close()

    async def prepare(self) -> None:
        """Have a key to sign with. The task exists by now, so a store that fails must not cost its id."""
        if not self._is_stored:
            with suppress(StoreError):
                await self.sync()
        self.keys = self.keys or [secrets.token_bytes(32)]

    async def sync(self) -> None:
        """Learn the store's keys, and add ours to them. Raises `StoreError`."""
        if self._store:
            if saved := await change(self._store, OWNER, NAME, _Record, self._joined, lambda _: KEPT_SECONDS):
                self._learn(saved)
            self._is_stored = True

    def _joined(self, stored: _Record | None) -> _Record | None:
        """A new key is not ours until it is saved, since another process may win the race."""
        record = stored or _Record([], 0)
        self._learn(record)
        wanted = self.keys or [secrets.token_bytes(32)]
        is_current = wanted == record.keys and time.time() < record.saved_at + RENEW_SECONDS
        return None if is_current else _Record(wanted, time.time())

    def _learn(self, record: _Record) -> None:
        self.keys = list(dict.fromkeys([*record.keys, *self.keys]))


class TaskIds:
    """Signs and checks the task ids of one caller in one request, in the fields that SEP-2663 defines."""

    __slots__ = ("_caller", "_keys", "_presented")

    def __init__(self, keys: TaskKeys, caller: Caller) -> None:
        self._keys = keys
        self._caller = caller
        self._presented: dict[str, str] = {}
        """The client gets an id back as it sent it, whichever key signed that."""

    async def to_server(self, method: str, params: Fields) -> Fields:
        """The params with the server's own ids. An id that this caller was not given is an `RpcError`."""
        if method != LISTEN and not method.startswith("tasks/"):
            return params
        if method == LISTEN:
            await self._keys.prepare()
        try:
            return _map_ids(params, self._open)
        except RpcError:
            await self._keys.sync()  # Another process may have added a key.
            return _map_ids(params, self._open)

    def to_client(self, params: Fields) -> Fields:
        return _map_ids(params, lambda id: self._presented.get(id) or self._sign(id, self._keys.keys[0]))

    async def response_to_client(self, method: str, response: Response) -> Response:
        result = response.result
        if result and "taskId" in result and (method.startswith("tasks/") or result_type(result) == "task"):
            await self._keys.prepare()
            return Response(self.to_client(result))
        return response

    def _sign(self, task_id: str, key: bytes) -> str:
        caller = self._caller
        signed = encode([caller.principal, task_id, *([caller.forwarded] if caller.forwarded else [])])
        return f"{task_id}.{hmac.digest(key + caller.mount.encode(), signed, 'sha256')[:16].hex()}"

    def _open(self, signed: str) -> str:
        task_id = signed.rpartition(".")[0]
        for key in self._keys.keys:
            if hmac.compare_digest(self._sign(task_id, key).encode(), signed.encode()):
                self._presented[task_id] = signed
                return task_id
        raise RpcError(INVALID_PARAMS, "Unknown task")


def _map_ids(source: Fields, convert: Callable[[str], str]) -> Fields:
    mapped = dict(source)
    if (task_id := field(source, "taskId", str)) is not None:
        mapped["taskId"] = raw(convert(task_id))
    wanted = field(source, "notifications", Fields)
    if wanted is not None:
        if task_ids := field(wanted, "taskIds", list[str]):
            wanted["taskIds"] = raw([convert(each) for each in task_ids])
        # Written anew in any case, so that the server cannot read a duplicate key differently.
        mapped["notifications"] = raw(wanted)
    return mapped
