"""JSON-RPC errors and the codes that MCP gives them (2026-07-28, basic/index)."""

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from gateway.protocol.faults import Fault, Remedy

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022


class Error(Struct, gc=False):
    """The `error` member of a response."""

    code: int
    message: str
    data: Raw | UnsetType = UNSET


def error(code: int, message: str, data: object = None) -> Error:
    return Error(code, message, UNSET if data is None else Raw(msgspec.json.encode(data)))


class RpcError(Fault):
    """Raised to answer the current request with an error."""

    def __init__(
        self, code: int, message: str, data: object = None, *, remedy: Remedy | None = None, quoted: str = ""
    ) -> None:
        super().__init__(message, remedy, quoted)
        self.error = error(code, str(self), data)


class ServerRefusal(RpcError):
    """Raised to pass on a server's own error. None of its words are the gateway's."""

    def __init__(self, error: Error) -> None:
        super().__init__(error.code, "", quoted=error.message)
        self.error = error
