"""The notes handler: check the envelope, name the principal, run one method."""

import asyncio
import sqlite3
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import version
from pathlib import Path

from aiohttp import web

from gateway.notes import export, resources, tools
from gateway.notes.access import AccessPolicy
from gateway.notes.call import PUBLIC, NotesCall, Result
from gateway.notes.database import Database
from gateway.protocol.envelope import (
    CLIENT_CAPABILITIES,
    LISTEN,
    MODERN_VERSION,
    PROTOCOL_VERSION,
    SERVER_INFO,
)
from gateway.protocol.errors import INTERNAL_ERROR, METHOD_NOT_FOUND, UNSUPPORTED_VERSION, RpcError, error
from gateway.protocol.jsonrpc import Fields, Response, field, fields, required
from gateway.upstream.seam import Notify, NotSent, Request


def discover(call: NotesCall) -> Result:
    return {
        "supportedVersions": [MODERN_VERSION],
        "capabilities": {
            "tools": {},
            "prompts": {},
            "completions": {},
            "resources": {"subscribe": True, "listChanged": True},
        },
        "instructions": "Markdown notes in workspaces. Tools take the workspace as workspaceUri.",
        **PUBLIC,
    }


METHODS: dict[str, Callable[[NotesCall], Result]] = {
    "server/discover": discover,
    "tools/list": tools.list_tools,
    "tools/call": tools.call_tool,
    "resources/list": resources.list_resources,
    "resources/templates/list": resources.list_templates,
    "resources/read": resources.read,
    "prompts/list": resources.list_prompts,
    "prompts/get": resources.get_prompt,
    "completion/complete": resources.complete,
}


class NotesHandler:
    """The notes server, as an `Upstream`. `tokens` and `workspaces` are keyed by the principal's name."""

    def __init__(
        self,
        db: Path | None = None,
        export_folder: Path | None = None,
        tokens: Mapping[str, str] | None = None,
        workspaces: Mapping[str, Iterable[str]] | None = None,
    ) -> None:
        self.base_url = ""
        """The URL under which `routes()` are served. Whoever serves them sets it."""
        self._access = AccessPolicy(tokens or {}, workspaces or {})
        self._db = Database(db)
        self._export_folder = export_folder
        self._identity = {SERVER_INFO: {"name": "eragate-notes", "version": version("eragate")}}
        self._closing = asyncio.Event()

    def routes(self) -> list[web.RouteDef]:
        page = export.ExportSetupPage(self._db, self._access)
        return [web.get(export.SETUP_PATH, page.show), web.post(export.SETUP_PATH, page.save)]

    async def send(self, request: Request, notify: Notify) -> Response:
        if self._closing.is_set():
            raise NotSent("The notes handler has shut down")
        try:
            result = await self._run(request, notify)
        except RpcError as problem:
            return Response(error=problem.error)
        except sqlite3.Error as problem:
            return Response(error=error(INTERNAL_ERROR, f"The notes database failed: {problem}"))
        return Response(fields(**{"resultType": "complete", **result, "_meta": self._identity}))

    async def _run(self, request: Request, notify: Notify) -> Result:
        principal = self._access.identify(request.caller)
        _check_version(request)
        capabilities = required(request.meta, CLIENT_CAPABILITIES, Fields)
        pages_url = self.base_url.rstrip("/") if self._access.can_sign_in(principal.name) else ""
        call = NotesCall(
            request.params, capabilities, principal, self._db, self._export_folder, pages_url or None
        )
        if request.method == LISTEN:
            return await resources.listen(call, notify, self._closing)
        if request.method not in METHODS:
            raise RpcError(METHOD_NOT_FOUND, f"Unknown method {request.method!r}")
        return await self._db.run(METHODS[request.method], call)

    async def close(self) -> None:
        """Ends each listen with its final result."""
        self._closing.set()
        await self._db.close()


def _check_version(request: Request) -> None:
    if request.method == "initialize":
        requested = field(request.params, "protocolVersion", str) or ""
    elif (requested := required(request.meta, PROTOCOL_VERSION, str)) == MODERN_VERSION:
        return
    message = f"This server speaks only MCP {MODERN_VERSION}; older clients can use it through eragate serve"
    raise RpcError(UNSUPPORTED_VERSION, message, {"supported": [MODERN_VERSION], "requested": requested})
