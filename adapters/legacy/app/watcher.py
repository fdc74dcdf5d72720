"""LEGACY: what a mount's meter, census and shadow learn of relayed calls."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

from adapters.legacy.calls.call import Call
from adapters.legacy.reshape.roots import RootsPolicy
from adapters.legacy.sessions.session import Session, envelope_of, own_meta
from adapters.legacy.settings import with_legacy_keys
from gateway.app.mounts.mount import Mount
from gateway.app.mounts.server import Server
from gateway.migration.meter import Measurement
from gateway.migration.shadow import NOT_LISTED, AskAgain
from gateway.protocol.envelope import MRTR_FIELDS, PROGRESS_TOKEN, split_meta
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import NULL, Fields, Response, field, load
from gateway.telemetry.report import Client, outcome_of
from gateway.upstream.seam import Request


class MigrationWatcher(NamedTuple):
    """A relay's `Watcher`. The calls of a server that has been removed are not mirrored."""

    mount: Mount
    server: Server
    is_removed: bool

    def measure(self, call: Call) -> Measurement:
        return self.server.meter.measure(call.method, call.params, call.caller)

    def lost(self) -> None:
        self.server.session_lost()

    def used(self, client: Client, feature: str) -> None:
        self.mount.history.used(client, feature)

    def answered(self, session: Session, call: Call, response: Response, ask_again: AskAgain) -> None:
        shadow = None if self.is_removed else self.mount.sides.shadow
        if not (shadow and shadow.picks(call.method, call.params or {})) or outcome_of(response) == "failed":
            return
        with suppress(RpcError):
            params, meta = split_meta(call.params)
            params = {key: value for key, value in params.items() if key not in MRTR_FIELDS and value != NULL}
            meta.pop(PROGRESS_TOKEN, None)
            meta = {**own_meta(session, meta), **envelope_of(session)}
            request = Request(call.method, params, meta, call.caller)
            obstacle = partial(self._obstacle, session, request, call.tool)
            shadow.mirror(request, response, session.client.protocol, ask_again, obstacle)

    async def _obstacle(self, session: Session, request: Request, tool: str | None) -> str | None:
        sides = self.mount.sides
        assert sides.router and sides.modern
        if await sides.router.modern_side_lacks(request):
            return NOT_LISTED
        policy = RootsPolicy(with_legacy_keys(self.mount.settings).roots)
        if tool and policy.covers(tool) and "roots" in load(session.record.capabilities):
            listed = await sides.modern.server.stack.catalog.find(tool, request.meta, request.caller)
            argument = policy.argument_for(tool, listed.definition) if listed else None
            arguments = field(request.params, "arguments", Fields) or {}
            if argument and arguments.get(argument.name, NULL) == NULL:
                return "roots.arguments would fill an argument, and a relayed session's roots are not known"
        return None
