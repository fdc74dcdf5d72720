"""What a modern request over HTTP must look like (2026-07-28, basic/transports/streamable-http)."""

import msgspec
from multidict import CIMultiDictProxy

from gateway.protocol.bounds import DESCRIPTION_BYTES, check_size
from gateway.protocol.envelope import (
    CLIENT_CAPABILITIES,
    CLIENT_INFO,
    MODERN_VERSION,
    PROTOCOL_VERSION,
    split_meta,
)
from gateway.protocol.errors import HEADER_MISMATCH, INVALID_PARAMS, UNSUPPORTED_VERSION, RpcError
from gateway.protocol.headers import (
    METHOD_HEADER,
    NAME_HEADER,
    NAMED_BY,
    PARAM_PREFIX,
    VERSION_HEADER,
    decode_value,
)
from gateway.protocol.jsonrpc import Fields, field
from gateway.telemetry.report import Client
from gateway.upstream.seam import Caller, Request

_PARAM_PREFIX = PARAM_PREFIX.lower()


def read_request(
    headers: CIMultiDictProxy[str], method: str, source: Fields | None, caller: Caller
) -> tuple[Request, str | None]:
    """The request, and the tool, prompt, resource or task that it names. Raises `RpcError`, for a 400."""
    params, meta = split_meta(source)
    version = field(meta, PROTOCOL_VERSION, str)
    if version is None:
        raise RpcError(INVALID_PARAMS, f"params._meta lacks {PROTOCOL_VERSION}")
    for key in (CLIENT_INFO, CLIENT_CAPABILITIES):
        check_size(key, meta.get(key, b""), DESCRIPTION_BYTES)
    if field(meta, CLIENT_CAPABILITIES, Fields) is None:
        raise RpcError(INVALID_PARAMS, f"params._meta lacks {CLIENT_CAPABILITIES}")
    _check_header(headers, VERSION_HEADER, version)
    if version != MODERN_VERSION:
        raise unsupported_version(version)
    _check_header(headers, METHOD_HEADER, method)
    name = field(params, NAMED_BY[method], str) if method in NAMED_BY else None
    if name is not None:
        _check_header(headers, NAME_HEADER, name)
    mirrored = {key: _single_header(headers, key) for key in headers if key.lower().startswith(_PARAM_PREFIX)}
    return Request(method, params, meta, caller, mirrored), name


def unsupported_version(requested: str) -> RpcError:
    message = f"Unsupported protocol version; this server speaks {MODERN_VERSION}"
    return RpcError(
        UNSUPPORTED_VERSION,
        message,
        {"supported": [MODERN_VERSION], "requested": requested},
        remedy="version",
    )


class _ClientInfo(msgspec.Struct):
    """The part of `clientInfo` that reports use."""

    name: str = ""
    version: str | float = ""


def client_of(meta: Fields) -> Client:
    try:
        info = msgspec.json.decode(meta.get(CLIENT_INFO, b"{}"), type=_ClientInfo)
    except msgspec.ValidationError:
        info = _ClientInfo()
    return Client(info.name, str(info.version), "modern", MODERN_VERSION, "http")


def _check_header(headers: CIMultiDictProxy[str], name: str, expected: str) -> None:
    value = _single_header(headers, name)
    if (decode_value(value) if name is NAME_HEADER else value) != expected:
        raise RpcError(HEADER_MISMATCH, f"The {name} header does not match the body")


def _single_header(headers: CIMultiDictProxy[str], name: str) -> str:
    values = headers.getall(name, ())
    if len(values) != 1:
        raise RpcError(HEADER_MISMATCH, f"The {name} header is {'repeated' if values else 'missing'}")
    value = values[0].strip(" \t")
    if not value.isascii():
        raise RpcError(HEADER_MISMATCH, f"The {name} header must use the =?base64?...?= form for this value")
    return value
