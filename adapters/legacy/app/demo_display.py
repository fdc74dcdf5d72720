"""LEGACY: the demo's display: the legacy wire on the left, the modern wire on the right, in order of time."""

import asyncio
import threading
from concurrent.futures import Future

import click
from rich.console import Console
from rich.prompt import Prompt
from rich.rule import Rule
from rich.text import Text

from gateway.protocol.jsonrpc import Message, Response
from gateway.telemetry.caption import caption
from gateway.telemetry.taps import Crossing
from gateway.telemetry.wire_trace import CLIENT_COLOUR, SERVER_COLOUR, WIDEST, WireColumns


class DemoDisplay:
    """The tap that prints the two wires side by side, and puts the server's question to the person."""

    def __init__(self, interactive: bool) -> None:
        self._interactive = interactive
        self._console = Console(highlight=False, markup=False)
        self._console.width = min(self._console.width, WIDEST)
        self._columns = WireColumns(self._console)

    def begin(self, gateway_url: str, server_url: str) -> None:
        self._columns.row(
            Text("LEGACY WIRE, MCP 2025-11-25", f"bold {CLIENT_COLOUR}"),
            Text("MODERN WIRE, MCP 2026-07-28", f"bold {SERVER_COLOUR}"),
        )
        both = f"{self._columns.left}{self._columns.line}{self._columns.right}"
        self._columns.row(Text(f"client {both} eragate"), Text(f"eragate {both} notes server"))
        self._columns.row(Text(gateway_url, "dim"), Text(server_url, "dim"))

    def act(self, title: str, explanation: str) -> None:
        self._console.print()
        self._console.print(
            Rule(Text(title, "bold"), characters=self._columns.line, style="dim", align="left")
        )
        self._console.print(explanation, style="italic", end="\n\n")

    def see(self, crossing: Crossing) -> None:
        self._columns.show(crossing.server is not None, crossing.is_sent, caption(crossing.message))

    def end(self, request: Crossing, response: Response | None, cause: str) -> None:
        if response:
            words = caption(Message("2.0", result=response.result, error=response.error))
            self._columns.show(request.server is not None, not request.is_sent, words)

    async def close(self) -> None:
        """All is printed as it comes."""

    def conclude(self, sentence: str) -> None:
        self._console.print(f"\n{sentence}", style="bold green")

    async def ask(self, question: str, choices: list[str], usual: str) -> str:
        if not self._interactive:
            self._columns.row(Text(f"    {question} {usual} (scripted)", "magenta"), "")
            return usual
        answer: Future[str] = Future()
        answer.set_running_or_notify_cancel()

        def prompt() -> None:
            text = Text(f"    {question}", "bold magenta")
            try:
                answer.set_result(
                    Prompt.ask(
                        text, console=self._console, choices=choices, default=usual, case_sensitive=False
                    )
                )
            except EOFError:
                answer.set_exception(click.Abort())

        # The servers share this loop, so it must go on. A daemon, so that Ctrl-C need not wait for Enter.
        threading.Thread(target=prompt, daemon=True).start()
        return await asyncio.wrap_future(answer)
