"""LEGACY: the script of `eragate demo`: a legacy client deletes a note through a gateway."""

from contextlib import AsyncExitStack
from typing import Any

from adapters.legacy.app.compare import LegacyClient
from adapters.legacy.app.demo_display import DemoDisplay
from gateway.app.loopback_servers import gateway_to, modern_server
from gateway.app.notes_hosting import open_notes
from gateway.compare.wire import ArmTarget, Wire
from gateway.protocol.jsonrpc import Response
from gateway.settings.models import CannotRun, Notes
from gateway.telemetry.caption import opened

WORKSPACE = "file:///work/notes"
HOSTILE_ROOT = "file:///work/notes/%2e%2e/private"
STRAY_COPY = "note-14"

_DELETE = {"name": "notes_delete", "arguments": {"title": "TPS report"}}


class _Person:
    """Whoever sits at the legacy client, with one folder open."""

    def __init__(self, display: DemoDisplay, root: str) -> None:
        self._display = display
        self._root = root

    async def __call__(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        if method == "roots/list":
            return {"roots": [{"uri": self._root}]}
        notes = params["requestedSchema"]["properties"]["note_id"]["enum"]
        note = await self._display.ask("Which note?", notes, STRAY_COPY)
        if await self._display.ask(f"Delete {note}?", ["yes", "no"], "yes") == "no":
            return {"action": "decline"}
        return {"action": "accept", "content": {"note_id": note, "confirm": True}}


async def play_demo(is_interactive: bool) -> None:
    display = DemoDisplay(is_interactive)
    async with AsyncExitStack() as stack:
        handler = open_notes(Notes())
        stack.push_async_callback(handler.close)
        server = await stack.enter_async_context(modern_server(handler))
        gateway = await stack.enter_async_context(
            gateway_to(server, {"notes_*": "workspaceUri"}, taps=[display])
        )
        client = LegacyClient(Wire(ArmTarget("the gateway", gateway)), listens=False)
        stack.push_async_callback(client.close)
        display.begin(gateway, server)

        display.act("1. Connect", "The server has no initialize and no sessions. eragate keeps the session.")
        await client.open()
        await client.call("tools/list", {}, _Person(display, WORKSPACE))

        display.act(
            "2. Delete a note",
            "The client's root becomes an argument; input_required becomes a live question.",
        )
        outcome = _result(await client.call("tools/call", _DELETE, _Person(display, WORKSPACE)))
        if outcome.get("isError"):
            raise CannotRun(f"The deletion failed: {outcome['content'][0]['text']}")
        display.conclude("The client made one call. The server saw two, and kept nothing between them.")

        display.act(
            "3. Try a hostile root", "This root climbs out of the workspace, to someone else's notes."
        )
        outcome = _result(await client.call("tools/call", _DELETE, _Person(display, HOSTILE_ROOT)))
        if not outcome.get("isError"):
            raise CannotRun("The server did not refuse the hostile root")
        display.conclude("Refused. A root is only a hint: eragate normalises it, and the server decides.")


def _result(response: Response) -> dict[str, Any]:
    if response.error:
        raise CannotRun(f"The call failed: {response.error.message}")
    return opened(response.result)
