"""Task ids bound to a principal without state: clients see the server's id with a signature added."""

import hmac
import secrets
from collections.abc import Callable

from gateway.protocol.envelope import LISTEN, result_type
from gateway.protocol.errors import INVALID_PARAMS, RpcError
from gateway.protocol.jsonrpc import Fields, Response, encode, field, raw
from gateway.settings.models import Settings, read_secret

_PROCESS_KEY = secrets.token_bytes(32)


def task_key(settings: Settings) -> bytes:
    if secret := read_secret(settings.auth.task_key_env):
        return secret.encode()
    return _PROCESS_KEY


class TaskIds:
    """Signs and checks the task ids of one principal, in the fields that SEP-2663 defines."""

    __slots__ = ("_key", "_principal")

    def __init__(self, key: bytes, principal: str) -> None:
        self._key = key
        self._principal = principal

    def to_server(self, method: str, params: Fields) -> Fields:
        """The params with the server's own ids. An id that this principal was not given is an `RpcError`."""
        if method == LISTEN or method.startswith("tasks/"):
            return _map_ids(params, self._open)
        return params

    def to_client(self, params: Fields) -> Fields:
        return _map_ids(params, self._sign)

    def response_to_client(self, method: str, response: Response) -> Response:
        result = response.result
        if result and "taskId" in result and (method.startswith("tasks/") or result_type(result) == "task"):
            return Response(self.to_client(result))
        return response

    def _sign(self, task_id: str) -> str:
        return f"{task_id}.{hmac.digest(self._key, encode([self._principal, task_id]), 'sha256')[:16].hex()}"

    def _open(self, signed: str) -> str:
        task_id = signed.rpartition(".")[0]
        if not hmac.compare_digest(self._sign(task_id).encode(), signed.encode()):
            raise RpcError(INVALID_PARAMS, "Unknown task")
        return task_id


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
