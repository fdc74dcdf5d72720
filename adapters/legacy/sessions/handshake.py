"""LEGACY: opening a session, so that one which its client never hears of leaves nothing behind."""

import asyncio
from contextlib import suppress
from time import time
from typing import Any

from adapters.legacy.reshape.versions import negotiate
from adapters.legacy.sessions.record import FORMAT, SessionRecord, read_side
from adapters.legacy.sessions.registry import Sessions
from adapters.legacy.sessions.session import Backend, Session
from gateway.front.auth.gate import subject_of
from gateway.front.failures import EXPECTED_FAILURES, explain
from gateway.protocol.bounds import DESCRIPTION_BYTES, check_size
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import Fields, field, load, raw, required
from gateway.telemetry.report import UNDETECTED, CallReport, Client, capability_names
from gateway.upstream.seam import Caller, UpstreamFault

ABANDONED_SECONDS = 5
"""How long a handshake goes on after its client has hung up. Only a finished one can be undone."""

OpenedSession = tuple[Session, Fields]
"""A new session, and the result of its `initialize`."""


async def open_session(
    sessions: Sessions, params: Fields, caller: Caller, transport: str, stored: bool
) -> OpenedSession:
    opening = asyncio.create_task(_open(sessions, params, caller, transport, stored))
    try:
        return await asyncio.shield(opening)
    except asyncio.CancelledError:
        sessions.runtime.spawn(_end_unwanted(opening))
        raise


def client_info(params: Fields) -> dict[str, Any]:
    """The client's `clientInfo`, with a missing name or version filled in: a modern server requires both."""
    info = {name: load(value) for name, value in (field(params, "clientInfo", Fields) or {}).items()}
    info = {name: value for name, value in info.items() if value is not None}
    return {**info, "name": str(info.get("name", "unknown")), "version": str(info.get("version", "unknown"))}


async def _open(
    sessions: Sessions, params: Fields, caller: Caller, transport: str, stored: bool
) -> OpenedSession:
    began, mount = time(), caller.mount
    for name in ("clientInfo", "capabilities"):
        check_size(name, params.get(name, b""), DESCRIPTION_BYTES)
    version, info = negotiate(required(params, "protocolVersion", str)), client_info(params)
    client = Client(info["name"], info["version"], "legacy", version, transport)
    report = CallReport(client, caller.principal, UNDETECTED, "initialize", None, "cancelled", 0, mount=mount)
    report.capabilities = capability_names(params.get("capabilities"))

    async def greet(backend: Backend) -> OpenedSession:
        side = read_side(backend.name)
        report.upstream, report.is_relayed = side.upstream, side.is_relayed
        with sessions.usage(mount, backend.name):
            draft = SessionRecord(
                FORMAT, backend.name, caller.owner, client, raw(info), mount=mount, subject=subject_of(caller)
            )
            record, result = await backend.initialize(draft, params, caller)
            session = await sessions.create(record, caller, stored)
        report.client, report.outcome = record.client, "ok"
        return session, result

    try:
        sessions.check_room(caller, stored)
        backend = await sessions.backends(mount).choose(client, caller)
        try:
            return await greet(backend)
        except (RpcError, UpstreamFault) as problem:
            if not await sessions.backends(mount).was_misjudged(backend, caller, problem):
                raise
        return await greet(await sessions.backends(mount).choose(client, caller))
    except EXPECTED_FAILURES as problem:
        failure, report.outcome = explain(problem)
        report.cause = failure.cause
        raise
    finally:
        report.server_seconds = time() - began
        sessions.runtime.observe(report)


async def _end_unwanted(opening: asyncio.Task[OpenedSession]) -> None:
    with suppress(TimeoutError, *EXPECTED_FAILURES):
        async with asyncio.timeout(ABANDONED_SECONDS):
            session, _ = await opening
        session.end("closed")
