"""LEGACY HTTP+SSE (2024-11-05, basic/transports): a GET for all output, and POSTs for input."""

import asyncio
from contextlib import suppress

from aiohttp import web
from yarl import URL

from adapters.legacy.sessions.record import is_id, new_id, public_id, scoped_id
from adapters.legacy.sessions.registry import Sessions, may_take_over
from adapters.legacy.sessions.session import Session
from adapters.legacy.transports import dispatch
from adapters.legacy.transports.connection import ClientConnection
from adapters.legacy.transports.dispatch import keep_alive
from gateway.background import is_set_within
from gateway.front.auth.gate import names_a_user, subject_of
from gateway.front.auth.sites import SSE_PATH, mount_path
from gateway.front.body import read_body
from gateway.front.http import EventStream, Refusal
from gateway.front.server import Front
from gateway.large_messages import read_message
from gateway.protocol import sse
from gateway.protocol.jsonrpc import Message, encode, load
from gateway.protocol.reading import Malformed, decode, is_batch
from gateway.quota import Quota
from gateway.store.base import StoreError
from gateway.upstream.seam import Caller

TRANSPORT = "http+sse"
MESSAGE_PATH = "/messages"

_ADDRESS = "address"
"""The record that tells other processes whose connection an id names, while it is open."""
_ADDRESS_BEATS = 3
_REFUSED = b"!"
"""Marks a refusal that is forwarded in place of a message. No JSON begins with it."""


class HttpSse:
    """The routes `/sse` and `/messages`, and the connections that are open on them in this process."""

    def __init__(self, sessions: Sessions, front: Front) -> None:
        self._sessions = sessions
        self._runtime = sessions.runtime
        self._front = front
        self._clients: dict[str, ClientConnection] = {}
        self._quota = Quota()

    async def get(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        runtime, sessions = self._runtime, self._sessions
        if not self._quota.admits(caller.account.name, 1, limit := runtime.settings().limits.sessions):
            raise Refusal(503, f"There are as many sessions as limits.sessions ({limit})", remedy="limit")
        await dispatch.challenge_early(sessions, caller, TRANSPORT)
        stream = EventStream(request, runtime.settings().limits.client_seconds)
        id, ended = scoped_id(caller.mount, new_id()), asyncio.Event()
        client = ClientConnection(
            sessions, TRANSPORT, caller, lambda data: stream.write(sse.frame(data)), ended.set
        )
        self._clients[id] = client
        self._quota.add(caller.account.name, 1)
        sessions.mailboxes[id] = lambda data: runtime.spawn(_deliver(client, _unpack(data)))
        try:
            revision = await self._publish(id, client, 0)
            await stream.write(sse.frame(self._endpoint(request, caller.mount, id).encode(), name="endpoint"))
            with self._front.admissions.watching(lambda: client.caller, ended.set):
                while stream.alive and not await is_set_within(
                    ended, runtime.settings().http.keep_alive_seconds
                ):
                    name = client.session.client.name if client.session else ""
                    await stream.write(keep_alive(runtime.settings().workarounds_for(name)))
                    revision = await self._publish(id, client, revision)
            await stream.write(b"", last=True)
            return stream.response
        finally:
            del self._clients[id], sessions.mailboxes[id]
            self._quota.add(caller.account.name, -1)
            client.close()
            if sessions.store.shared:
                runtime.spawn(sessions.store.drop(id))

    async def post(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        id, limits = request.query.get("sessionId", ""), self._runtime.settings().limits
        if not id:
            raise Refusal(
                400, "sessionId is missing: post to the URL of the endpoint event", remedy="client_url"
            )
        id = scoped_id(caller.mount, id)
        body: bytes | Malformed
        message = None
        try:
            body = await read_body(request, limits, skim=True)
            if id in self._clients or self._sessions.store.shared:
                if is_batch(body):
                    await read_message(dispatch.split_batch, body, limits)
                else:
                    message = await read_message(decode, body, limits.nesting)
        except Malformed as problem:
            if not problem.is_addressed:
                raise
            body = problem
        if id in self._clients:
            is_taken = await self._take(id, body, message, caller)
        else:
            is_taken = await self._forward(id, body, caller)
        if not is_taken:
            raise Refusal(
                404, f"That stream is unknown or has closed: GET {SSE_PATH} again", remedy="session"
            )
        return web.Response(status=202)

    async def _take(self, id: str, body: bytes | Malformed, message: Message | None, caller: Caller) -> bool:
        client = self._clients[id]
        if client.caller.owner != caller.owner:
            if not await self._may_post(
                client.caller.owner, subject_of(client.caller), caller, client.session
            ):
                return False
            if client.session:
                await client.session.pass_to(caller)
        client.caller = caller
        await client.until_read()
        await asyncio.shield(self._runtime.spawn(_deliver(client, body, message)))
        return True

    async def _forward(self, id: str, body: bytes | Malformed, caller: Caller) -> bool:
        """Pass a message to the process with the stream.

        No token is stored, so that process uses the one it has. Only its own user may have it do so.
        """
        store = self._sessions.store
        address = await store.load(id, _ADDRESS) if store.shared and is_id(public_id(id)) else None
        if address is None:
            return False
        owner, _, subject = address.value.decode().partition("\0")
        is_known = not owner or (subject and names_a_user(caller))
        if owner != caller.owner and not (is_known and await self._may_post(owner, subject, caller)):
            return False
        await store.signal(id, b"post " + _pack(body))
        return True

    async def _may_post(
        self, owner: str, subject: str, caller: Caller, session: Session | None = None
    ) -> bool:
        if caller.principal is not None or not caller.credential:
            return False
        await dispatch.verify(self._sessions, caller, TRANSPORT)
        mount = self._sessions.backends(caller.mount)
        return await may_take_over(owner, subject, caller, mount, session.backend if session else None)

    async def _publish(self, id: str, client: ClientConnection, revision: int) -> int:
        """Renew the record by which other processes find this connection. Gives its new revision."""
        store = self._sessions.store
        if not store.shared:
            return 0
        seconds = self._runtime.settings().http.keep_alive_seconds * _ADDRESS_BEATS
        caller = client.caller
        owner = f"{caller.owner}\0{subject_of(caller)}" if names_a_user(caller) else caller.owner
        with suppress(StoreError):
            for known in (revision, 0, revision + 1):
                if await store.save(id, _ADDRESS, known, owner.encode(), seconds, is_open=True):
                    return known + 1
        return revision

    def _endpoint(self, request: web.Request, mount: str, id: str) -> str:
        base = self._front.entrance().sites.base_url(request.headers, request.remote)
        url = f"{base}{mount_path(mount)}{MESSAGE_PATH}?sessionId={public_id(id)}"
        return url if self._runtime.settings().legacy.absolute_endpoint else URL(url).raw_path_qs


async def _deliver(client: ClientConnection, body: bytes | Malformed, message: Message | None = None) -> None:
    await (client.refuse(body) if isinstance(body, Malformed) else client.receive(body, message))


def _pack(body: bytes | Malformed) -> bytes:
    if isinstance(body, bytes):
        return body
    return _REFUSED + encode([body.error.code, str(body), body.id, body.answers])


def _unpack(data: bytes) -> bytes | Malformed:
    return Malformed(*load(data.removeprefix(_REFUSED))) if data.startswith(_REFUSED) else data
