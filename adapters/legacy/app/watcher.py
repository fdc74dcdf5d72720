"""LEGACY: what a mount's meter, census and shadow learn of relayed calls."""

from contextlib import suppress
from typing import NamedTuple

from adapters.legacy.calls.call import Call
from adapters.legacy.sessions.session import Session, envelope_of, own_meta
from gateway.app.mounts.mount import Mount
from gateway.migration.meter import Measurement, Meter
from gateway.migration.shadow import AskAgain
from gateway.protocol.envelope import MRTR_FIELDS, PROGRESS_TOKEN, split_meta
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import NULL, Response
from gateway.telemetry.report import Client, outcome_of
from gateway.upstream.seam import Request


class MigrationWatcher(NamedTuple):
    """A relay's `Watcher`. The calls of a server that has been removed are not mirrored."""

    mount: Mount
    meter: Meter
    is_removed: bool

    def measure(self, call: Call) -> Measurement:
        return self.meter.measure(call.method, call.params, call.caller)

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
            shadow.mirror(request, response, session.client.protocol, ask_again)
