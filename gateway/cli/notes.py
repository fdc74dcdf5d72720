"""`eragate notes`: the modern handler alone."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import click
from pydantic import Field, model_validator

from gateway.app.event_loop import run
from gateway.app.notes_hosting import open_notes, token_in
from gateway.background import until
from gateway.front.auth.gate import BEARER, Gate
from gateway.front.auth.sites import MCP_PATH
from gateway.front.entrance import fixed_entrance
from gateway.front.http import Refusal
from gateway.front.modern import Choice, ModernEndpoint
from gateway.front.server import Front
from gateway.front.stdio import StdioServer
from gateway.notes import NotesHandler
from gateway.settings.loading import load_settings
from gateway.settings.models import (
    Address,
    Auth,
    CannotRun,
    Http,
    Limits,
    Listener,
    Log,
    Notes,
    Section,
    Settings,
)
from gateway.telemetry.logs import call_logger, configure_logging


@click.command("notes")
@click.option("--listen", metavar="HOST:PORT", help="Where to serve HTTP.  [default: 127.0.0.1:9000]")
@click.option("--stdio", is_flag=True, help="Serve standard input and output instead.")
@click.option("--db", metavar="FILE", help="The SQLite file, made if it is absent.  [default: in memory]")
@click.option("--config", metavar="FILE", type=Path, help="A TOML file with a [notes] table.")
@click.option("--token-env", metavar="VARIABLE", help="With --stdio: the variable with the caller's token.")
def command(
    listen: str | None, stdio: bool, db: str | None, config: Path | None, token_env: str | None
) -> None:
    """Run the notes handler alone. It speaks only 2026-07-28."""
    if stdio and listen:
        raise click.UsageError("Give either --listen or --stdio, not both")
    if token_env and not stdio:
        raise click.UsageError("--token-env goes with --stdio; over HTTP, each request carries a token")
    settings = Settings(**dict(load_settings(NotesSettings, config, {"listen": listen, "notes": {"db": db}})))
    if stdio and not token_env and (settings.notes.tokens_env or settings.auth.mode != "forward"):
        raise CannotRun("These settings ask callers for a token, so --stdio needs --token-env VARIABLE")
    configure_logging(settings.log)
    run(serve_notes(settings, stdio, token_env and token_in(token_env)))


log = logging.getLogger("eragate")


class NotesSettings(Section):
    """The tables that a server without upstreams has a use for."""

    listen: Listener = Address("127.0.0.1", 9000)
    notes: Notes = Field(default_factory=Notes)
    auth: Auth = Field(default_factory=Auth)
    http: Http = Field(default_factory=Http)
    log: Log = Field(default_factory=Log)
    limits: Limits = Field(default_factory=Limits)

    @model_validator(mode="before")
    @classmethod
    def _not_a_gateway(cls, table: dict[str, object]) -> dict[str, object]:
        if others := [key for key in table if key not in cls.model_fields]:
            raise ValueError(
                f"eragate notes has no use for {', '.join(others)}; it reads {', '.join(cls.model_fields)}. "
                "Give it a file of its own: in a gateway's, listen, [auth] and [http] describe the gateway"
            )
        return table


async def serve_notes(settings: Settings, stdio: bool, token: str | None) -> None:
    handler = open_notes(settings.notes)
    serving = asyncio.create_task(
        _serve_stdio(handler, settings, token) if stdio else _serve_http(handler, settings)
    )
    with suppress(NotImplementedError):  # Windows has no signal handlers.
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
    try:
        with suppress(asyncio.CancelledError):
            await serving
    finally:
        await handler.close()


async def _serve_http(handler: NotesHandler, settings: Settings) -> None:
    front = Front(fixed_entrance(settings))
    endpoint = ModernEndpoint(
        front,
        lambda *_: Choice("notes", handler),
        call_logger(settings.log, lambda: settings.log.server_errors),
    )
    front.route("POST", MCP_PATH, endpoint.post)
    async with _listening(front, handler):
        log.info("listening on %s%s", front.url, MCP_PATH)
        try:
            await asyncio.Future()
        finally:
            endpoint.end_listens()
            deadline = asyncio.get_running_loop().time() + settings.limits.drain_seconds
            await until(lambda: not endpoint.in_flight, deadline)


async def _serve_stdio(handler: NotesHandler, settings: Settings, token: str | None) -> None:
    try:
        caller = await Gate(settings).identify({"Authorization": BEARER + (token or "")})
    except Refusal as refusal:
        raise CannotRun(f"--token-env: {refusal}") from None
    async with AsyncExitStack() as stack:
        if settings.notes.export_folder:
            # The set-up page still needs HTTP, but only for a browser on this machine.
            pages = Front(fixed_entrance(Settings(listen=Address("127.0.0.1", 0))))
            await stack.enter_async_context(_listening(pages, handler))
        server = StdioServer(handler, caller, settings.limits)
        stack.push_async_callback(server.close)
        await server.serve()


@asynccontextmanager
async def _listening(front: Front, handler: NotesHandler) -> AsyncIterator[None]:
    """Within this block `front` listens, and serves the handler's pages too."""
    front.add_pages(handler.routes())
    try:
        await front.start()
        handler.base_url = front.base_url
        yield
    finally:
        await front.close()
