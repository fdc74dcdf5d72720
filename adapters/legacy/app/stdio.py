"""LEGACY: the life of `eragate stdio`: one client, until its input ends or a signal comes."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Self

from msgspec.structs import replace

from adapters.legacy.reshape.versions import negotiate
from adapters.legacy.sessions.registry import Sessions
from adapters.legacy.settings import LegacySettings
from adapters.legacy.transports.stdio import KINDS, StdioClient
from gateway.app.core import Core
from gateway.app.event_loop import first_of, signals
from gateway.ask.wrapper import how_people_are_asked, needs_page
from gateway.background import BackgroundTasks
from gateway.front.auth.gate import Gate
from gateway.front.entrance import fixed_entrance
from gateway.front.failures import internal
from gateway.front.http import Refusal
from gateway.front.server import Front
from gateway.front.stdio import StandardStreams
from gateway.login.sign_in import SignIn, for_one_person, sign_in_of
from gateway.protocol.envelope import LIST_KEYS
from gateway.protocol.errors import Error, RpcError
from gateway.protocol.jsonrpc import Message, Response, field, fields, load, required
from gateway.settings.models import Address, CannotRun
from gateway.upstream.child import hurry_children
from gateway.upstream.seam import Caller

log = logging.getLogger("eragate")

HANDSHAKE_HOLD_SECONDS = 5
"""How long a sign-in may delay `initialize`. Codex gives a server 10 s to start."""
CALL_HOLD_SECONDS = 15
"""How long a sign-in may delay any later request."""
POLL_SECONDS = 0.2
RETRY_SECONDS = 5

TOOL = "eragate_sign_in"
_LISTED = {
    "name": TOOL,
    "description": "This server's tools appear once the user has signed in. Call this to learn how.",
    "inputSchema": {"type": "object", "properties": {}},
    "annotations": {"readOnlyHint": True},
}
_DONE = "The user is signed in. If the server's tools are not listed yet, the user must restart the client"


@dataclass
class _Wait:
    """What a client that has no session yet waits for."""

    sign_in: SignIn
    refused: str | None
    """The authorization with which the handshake last failed."""
    retry_at: float = float("inf")
    failure: str | None = None
    """Why the handshake failed after the sign-in."""

    def has_new_token(self) -> bool:
        return not self.sign_in.is_waiting and self.sign_in.reread() not in (None, self.refused)


class SigningInClient(StdioClient):
    """While `initialize` waits for a sign-in, which outlasts a host's patience, the gateway answers."""

    def __init__(self, lines: StandardStreams, caller: Caller, sign_ins: Sequence[SignIn]) -> None:
        super().__init__(lines, caller)
        self._sign_ins = sign_ins
        self._wait: _Wait | None = None
        self._has_waited = False

    @asynccontextmanager
    async def attending(self) -> AsyncIterator[None]:
        """Within this block, a server's 401 sends the person to the browser."""
        async with AsyncExitStack() as attended:
            for sign_in in self._sign_ins:
                await attended.enter_async_context(sign_in.attended(self._hold_seconds))
            yield

    def _hold_seconds(self) -> float:
        return HANDSHAKE_HOLD_SECONDS if self._hello is None or self._wait else CALL_HOLD_SECONDS

    def _first_response(self, initialize: Message, response: Response) -> Response:
        if not (
            _is_about_credentials(response.error)
            and (begun := [it for it in self._sign_ins if it.is_waiting])
        ):
            return response
        self._wait, self._has_waited = _Wait(begun[0], begun[0].authorization), True
        self._reopen_unasked()
        return _stand_in_result(initialize)

    def _answer_here(self, request: Message) -> Response | None:
        if (wait := self._wait) and not wait.has_new_token():
            return _while_waiting(request, wait.failure or wait.sign_in.progress())
        if self._has_waited and request.method == "tools/call" and _names_our_tool(request):
            return Response(fields(content=[{"type": "text", "text": f"{_DONE}."}]))
        return super()._answer_here(request)

    async def _until_next_try(self) -> bool:
        """Wait until there is a new token, or it is time to try the last one again."""
        while wait := self._wait:
            await asyncio.sleep(POLL_SECONDS)
            if wait.has_new_token() or (not wait.sign_in.is_waiting and time.monotonic() > wait.retry_at):
                return True
        return await super()._until_next_try()

    async def _reopen(self) -> Error | None:
        if (refusal := await super()._reopen()) is None:
            self._wait = None
        elif wait := self._wait:
            wait.refused, wait.failure, wait.retry_at = wait.sign_in.authorization, None, float("inf")
            if not wait.sign_in.is_waiting:
                wait.failure = refusal.message
                if not _is_about_credentials(refusal):
                    wait.retry_at = time.monotonic() + RETRY_SECONDS
        return refusal


def _is_about_credentials(refusal: Error | None) -> bool:
    data = load(refusal.data) if refusal and refusal.data else None
    return isinstance(data, dict) and data.get("status") in (401, 403)


def _names_our_tool(call: Message) -> bool:
    with suppress(RpcError):
        return field(call.params or {}, "name", str) == TOOL
    return False


def _stand_in_result(hello: Message) -> Response:
    """The server's capabilities are not known yet, so this promises all three lists."""
    result = fields(
        protocolVersion=negotiate(required(hello.params or {}, "protocolVersion", str)),
        capabilities={kind: {"listChanged": True} for kind in KINDS},
        serverInfo={"name": "eragate", "version": "unknown"},
        instructions=f"While {TOOL} is this server's only tool, the user has yet to sign in to it.",
    )
    return Response(result)


def _while_waiting(request: Message, progress: str) -> Response:
    if request.method == "ping":
        return Response({})
    if key := LIST_KEYS.get(request.method or ""):
        return Response(fields(**{key: [_LISTED] if key == "tools" else []}))
    if request.method == "tools/call":
        return Response(fields(content=[{"type": "text", "text": f"{progress}."}], isError=True))
    return internal(progress)


class Host:
    """Watches the host's signals and streams while it is entered, and hurries the children once it has left.

    The official SDKs close the input, send SIGTERM after 2 s, and SIGKILL after 2 s more.
    """

    def __init__(self, lines: StandardStreams) -> None:
        self.has_signalled = asyncio.Event()
        """The host asks for a stop, but may still read answers."""
        self.has_left = asyncio.Event()
        """The host has signalled twice, signalled and closed the input, or closed both streams."""
        self.is_answered = asyncio.Event()
        """Set by the gateway once, after a signal, the host has had all its answers."""
        self._lines = lines
        self._signals = signals()
        self._watching = BackgroundTasks()

    async def __aenter__(self) -> Self:
        self._watching.spawn(self._watch())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._watching.close()

    async def _watch(self) -> None:
        await first_of(self._until_it_insists(), self._lines.until_abandoned())
        self.has_left.set()
        await hurry_children()

    async def _until_it_insists(self) -> None:
        await self._signals.get()
        self.has_signalled.set()
        await first_of(self._signals.get(), self._lines.input_ended.wait(), self.is_answered.wait())


async def serve_one_client(
    settings: LegacySettings, headers: dict[str, str], sessions_of: Callable[[Core], Sessions]
) -> None:
    settings = _for_one_client(settings, headers)
    try:
        caller = replace(await Gate(settings).identify(headers), is_private=True)
    except Refusal as refusal:
        raise CannotRun(f"{refusal}. Give it with --header-env Authorization:VARIABLE") from None
    sign_ins = [*filter(None, map(sign_in_of, settings.upstreams.values()))]
    lines = StandardStreams(settings.limits.message_bytes)
    client = SigningInClient(lines, caller, sign_ins)
    # The pages are for a browser on this machine alone. Another class of settings would slow the launch.
    pages = Front(fixed_entrance(LegacySettings(listen=Address("127.0.0.1", 0))))
    async with (
        Host(lines) as host,
        client.attending(),
        Core(settings, lambda: pages.url, is_shared=False) as core,
        AsyncExitStack() as opened,
    ):
        for line in how_people_are_asked(settings, is_stdio=True):
            log.info("%s", line)
        if needs_page(settings) or (core.notes and settings.notes.export_folder):
            pages.add_pages(core.pages())
            opened.push_async_callback(pages.close)
            await pages.start()
            if core.notes:
                core.notes.base_url = pages.url
        sessions = sessions_of(core)
        serving = asyncio.create_task(client.serve(sessions))
        await first_of(
            asyncio.wait([serving]), host.has_left.wait(), _drain_at_signal(host, core, sessions, client)
        )
        serving.cancel()
        with suppress(asyncio.CancelledError):
            await serving


async def _drain_at_signal(host: Host, core: Core, sessions: Sessions, client: StdioClient) -> None:
    await host.has_signalled.wait()
    core.questions.stop_holding()
    runtime = sessions.runtime
    deadline = runtime.loop.time() + runtime.settings().limits.drain_seconds
    await runtime.finish_calls(deadline)
    runtime.fail_calls()
    await client.until_answered(deadline)
    host.is_answered.set()


def _for_one_client(settings: LegacySettings, headers: dict[str, str]) -> LegacySettings:
    """The settings without the store and the listeners' secrets, which are there for `serve`."""
    if not settings.upstreams and not settings.fronts_notes:
        raise CannotRun(
            "eragate stdio serves one server, and [servers] are for eragate serve: give --upstream URL"
        )
    has_token = "Authorization" in headers and settings.auth.mode == "forward"
    upstreams = {name: for_one_person(each, has_token) for name, each in settings.upstreams.items()}
    http = settings.http.model_copy(update={"tls_cert_file": None, "tls_key_file": None})
    auth = settings.auth.model_copy(update={"task_key_env": None})
    changed = {"upstreams": upstreams, "servers": {}, "store": None, "http": http, "auth": auth}
    return settings.model_copy(update=changed)
