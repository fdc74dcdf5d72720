"""One process's part in an attempt: opening the browser, and waiting for it to come back."""

import asyncio
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

import click
from aiohttp import web
from yarl import URL

from gateway.ask.browser import open_in_browser
from gateway.background import BackgroundTasks
from gateway.login import SignInFailed
from gateway.login.record import ATTEMPT_SECONDS, Attempt, SignInKeeper, listen_at
from gateway.pages import render
from gateway.settings.models import UpstreamSettings

POLL_SECONDS = 0.1
_PAGE = "login/outcome.html"

_LINE_BYTES = 65536


class BrowserVisit:
    """Follows an attempt to its end, whichever process began it.

    Only the process that begins an attempt opens a tab. If that one is killed, another takes over its port,
    and finds the verifier in the record. `show` is given the attempt's link.
    """

    def __init__(
        self, keeper: SignInKeeper, show: Callable[[str], object], opens_browser: bool = True
    ) -> None:
        self.link: str | None = None
        self.lacks_browser = False
        self._keeper = keeper
        self._show = show
        self._opens_browser = opens_browser
        self._page: web.ServerRunner | None = None
        self._browser = BackgroundTasks()

    async def run(self, refused: str | None, challenge: str | None, replaces: bool = False) -> None:
        """When this returns, the record has new tokens. Raises `SignInFailed`."""
        begun = await asyncio.to_thread(self._keeper.begin, refused, challenge, replaces)
        try:
            if isinstance(begun, socket.socket):
                await self._serve(begun)
            while attempt := (record := self._keeper.file.read()).open_attempt:
                await self._follow(attempt, opens_tab=bool(begun) and self.link is None)
                await asyncio.sleep(POLL_SECONDS)
        finally:
            await self._browser.close()
            await self._stop_serving()
        if not begun and self.link is None and record.authorization not in (None, refused):
            return  # Another process was quicker, and any failure in the record is an old one.
        if record.attempt:
            raise SignInFailed(f"Nobody signed in within {ATTEMPT_SECONDS // 60} minutes")
        if record.failure or not record.authorization:
            raise SignInFailed(record.failure or "The sign-in was called off")

    async def come_back(self, address: str) -> None:
        """Take the address that the browser was sent to. Raises `SignInFailed`."""
        try:
            state = URL(address).query.get("state", "")
        except ValueError:
            state = ""
        await asyncio.to_thread(self._keeper.finish, address, state)

    async def _follow(self, attempt: Attempt, opens_tab: bool) -> None:
        if self.link not in (None, attempt.link):
            await self._stop_serving()  # `eragate login` has replaced the attempt, and has another port.
        elif self._page is None and (listener := listen_at(attempt.redirect_url)):
            await self._serve(listener)
        if self.link != attempt.link:
            self.link = attempt.link
            self._show(attempt.link)
        if opens_tab and self._opens_browser:
            self._browser.spawn(self._open(attempt.link))

    async def _open(self, link: str) -> None:
        self.lacks_browser = not await open_in_browser(link)

    async def _serve(self, listener: socket.socket) -> None:
        self._page = web.ServerRunner(web.Server(self._answer, access_log=None), shutdown_timeout=1)
        await self._page.setup()
        await web.SockSite(self._page, listener).start()

    async def _stop_serving(self) -> None:
        page, self._page = self._page, None
        if page:
            await page.cleanup()

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        if request.method != "GET" or "state" not in request.query:
            return web.Response(status=404)
        server = URL(self._keeper.url).host
        try:
            await self.come_back(f"http://127.0.0.1{request.raw_path}")
        except SignInFailed as problem:
            return render(_PAGE, 400, server=server, failure=str(problem))
        return render(_PAGE, server=server, failure=None)


async def sign_in_at_terminal(upstream: UpstreamSettings, opens_browser: bool) -> None:
    """Show the link, and wait for the browser or for a pasted address. Raises `SignInFailed`."""
    keeper = SignInKeeper(upstream)
    if keeper.is_machine(record := keeper.read()):
        return await asyncio.to_thread(keeper.refresh, record.authorization, None)
    pasting = BackgroundTasks()

    def show(link: str) -> None:
        click.echo(f"To sign in, open this link:\n\n{link}\n")
        click.echo("A browser on another machine ends at a page that does not load. Paste its address here.")
        if not pasting:
            pasting.spawn(_take_pastes(visit))

    visit = BrowserVisit(keeper, show, opens_browser)
    try:
        return await visit.run(None, None, replaces=True)
    finally:
        await pasting.close()


async def _take_pastes(visit: BrowserVisit) -> None:
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[bytes](1)

    def read() -> None:
        # Unbuffered, since Python cannot exit while a thread holds the lock of `sys.stdin`.
        with suppress(OSError, RuntimeError), open(0, "rb", buffering=0, closefd=False) as keyboard:
            while line := keyboard.readline(_LINE_BYTES):
                asyncio.run_coroutine_threadsafe(lines.put(line), loop).result()

    threading.Thread(target=read, daemon=True).start()
    while True:
        if address := (await lines.get()).decode(errors="replace").strip().strip("\"'<>"):
            try:
                await visit.come_back(address if "://" in address else f"http://{address}")
            except SignInFailed as problem:
                print(f"{problem}.", file=sys.stderr)
