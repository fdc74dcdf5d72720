"""Fixed limits on payloads that the gateway opens, far above real use. Others are limited only in size."""

from collections.abc import Sized

from gateway.protocol.errors import INVALID_PARAMS, RpcError

KIB = 1024

OPENED_VALUES = 100_000
"""The members or items that opening one payload may yield."""
LIST_VALUES = 1_000_000
"""The values, at all levels, in a list whose items are opened one by one, such as a page of tools."""
DESCRIPTION_BYTES = 256 * KIB
"""The size of `clientInfo`, and of a client's capabilities. A session sends both with each request."""
HEADER_VALUE_BYTES = 1024 * KIB
URI_BYTES = 64 * KIB
ROOTS = 1000
ROOTS_BYTES = 1024 * KIB
ROUND_QUESTIONS = 100


def check_size(what: str, value: Sized, limit: int) -> None:
    if len(value) > limit:
        raise RpcError(INVALID_PARAMS, f"{what} is larger than the gateway's limit of {limit // KIB:,} KiB")
