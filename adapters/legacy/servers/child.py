"""LEGACY: a child process as the pipe of one session, and its era (2026-07-28, basic/transports/stdio).

An old server may refuse `server/discover`, ignore it, hang on it or exit. Silence alone proves nothing, since
npx and uvx may still be downloading a modern one. So silence counts only against the time in which the same
command answers `initialize`.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import NamedTuple

from adapters.legacy.servers.held import Dispatcher, HeldLink, OpenPipe, Pipe
from adapters.legacy.servers.link import (
    PLAIN_PARAMS,
    ServerSession,
    SessionLost,
    discard,
    own_request,
    try_session,
)
from adapters.legacy.settings import LegacyLimits
from gateway.protocol.envelope import envelope
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import Fields, Response, fields
from gateway.upstream.child import ChildProcess, Command, start_child
from gateway.upstream.probe import Era, era_of
from gateway.upstream.seam import Caller, NotSent, UpstreamFault

ANSWER_SECONDS = 1
"""How long a child that is running gets to answer `server/discover`."""
HUNG_SECONDS = 10
"""After this much silence a second child is tried. Not sooner: two first runs of npx may collide."""


class Children:
    """Starts a command once for each pipe. `open` is an `OpenPipe`."""

    def __init__(self, command: Command, message_bytes: int) -> None:
        self.last_words = ""
        """The end of the standard error of the child that stopped last. It is for the operator alone."""
        self._command = command
        self._message_bytes = message_bytes

    @asynccontextmanager
    async def open(self, caller: Caller, dispatcher: Dispatcher) -> AsyncIterator[Pipe]:
        child = await start_child(self._command, self._message_bytes, dispatcher.take, dispatcher.lose)
        try:
            yield _ChildPipe(child)
        finally:
            await child.stop()
            self.last_words = child.last_words


class _ChildPipe(NamedTuple):
    """One running child, as a `Pipe`."""

    child: ChildProcess

    async def send(self, caller: Caller, message: bytes) -> None:
        while not self.child.writable.is_set():
            await self.child.writable.wait()
        if not self.child.write(message):
            raise SessionLost(await self.read(), "command")

    async def read(self) -> str:
        await self.child.ending.wait()
        return f"The server's process {await self.child.describe_end()}"


async def probe_command(open_pipe: OpenPipe, limits: LegacyLimits) -> Era:
    """The command's era, or else `UpstreamFault`. Either way, every child that this started has stopped."""
    link = HeldLink(open_pipe, limits)
    attempts = [asyncio.create_task(_ask(link))]
    try:
        await asyncio.wait(attempts, timeout=HUNG_SECONDS)
        if attempts[0].done() and (era := attempts[0].result()):
            return era
        attempts.append(asyncio.create_task(_ask_again(link, has_ended=attempts[0].done())))
        failure: UpstreamFault = NotSent(
            "The server answers neither server/discover nor initialize", remedy="command"
        )
        for attempt in asyncio.as_completed(attempts):
            try:
                if era := await attempt:
                    return era
            except (UpstreamFault, RpcError) as problem:
                failure = NotSent(
                    f"The server answers neither server/discover nor initialize: {problem}", remedy="command"
                )
        raise failure
    finally:
        for task in attempts:
            task.cancel()
        await asyncio.gather(link.close(), *attempts, return_exceptions=True)


async def _ask(link: HeldLink) -> Era | None:
    """Ask a new child for its era. None if it ends, or is silent for `limits.server_seconds`."""
    remote = await link.start(Caller())
    discovery = asyncio.create_task(_send(link, remote, "server/discover", fields(_meta=envelope({}))))
    handshake = asyncio.create_task(_takes_initialize(link, remote))
    try:
        await asyncio.wait([discovery, handshake], return_when=asyncio.FIRST_COMPLETED)
        if not discovery.done() and handshake.result():
            return "legacy"
        response = await discovery
        return era_of(response) if response else None
    finally:
        discovery.cancel()
        handshake.cancel()


async def _takes_initialize(link: HeldLink, remote: ServerSession) -> bool:
    """The pauses give `server/discover` its time, before the child has read anything and after it has."""
    await asyncio.sleep(ANSWER_SECONDS)
    response = await _send(link, remote, "initialize", PLAIN_PARAMS)
    await asyncio.sleep(ANSWER_SECONDS)
    return response is not None and response.error is None


async def _ask_again(link: HeldLink, has_ended: bool) -> Era:
    """A session shows that the command runs, and finishes any download. Then a new child is asked.

    Unless the first child `has_ended`, this one may hang. It gets twice as long as a session that starts
    beside it, on a machine that is just as busy.
    """
    await try_session(link, Caller())
    if has_ended:
        return await _ask(link) or "legacy"
    began, asking = monotonic(), asyncio.create_task(_ask(link))
    try:
        with suppress(UpstreamFault, RpcError):  # The other child may hold a lock.
            await try_session(link, Caller())
        await asyncio.wait([asking], timeout=monotonic() - began + ANSWER_SECONDS)
        return (asking.done() and asking.result()) or "legacy"
    finally:
        asking.cancel()


async def _send(link: HeldLink, remote: ServerSession, method: str, params: Fields) -> Response | None:
    with suppress(UpstreamFault):
        return await link.request(remote, Caller(), own_request(method, params), discard)
    return None
