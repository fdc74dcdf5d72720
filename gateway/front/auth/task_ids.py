"""Task ids bound to a caller without state: clients see the server's id with a signature added."""

import hmac
from collections.abc import Callable

from gateway.front.auth.task_keys import TaskKeys
from gateway.protocol.envelope import LISTEN, result_type
from gateway.protocol.errors import INVALID_PARAMS, RpcError
from gateway.protocol.jsonrpc import Fields, Response, encode, field, raw
from gateway.upstream.seam import Caller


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
