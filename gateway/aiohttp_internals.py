"""All that relies on aiohttp's private parts. pyproject.toml bounds aiohttp's version for this file.

A few low-level names without an underscore are used elsewhere, since a wrapper would slow each call:
a request's `protocol`, a stream's `total_bytes` and `on_eof`, and the options of `RequestHandler`.
"""

from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property, partial
from typing import Any

import aiohttp
from aiohttp import web
from aiohttp.helpers import TimerNoop
from aiohttp.http import StreamWriter
from aiohttp.streams import EMPTY_PAYLOAD
from aiohttp.typedefs import Handler
from multidict import CIMultiDictProxy
from yarl import URL

Shortcut = Callable[[Handler, web.Request], Awaitable[web.StreamResponse]]
"""Sees each request before aiohttp's router, which is its first argument."""

_NO_TIMER = TimerNoop()


class RepeatedPost(aiohttp.ClientRequest):
    """Small POSTs to one URL, on a session's pool but without its `request` method.

    That method spends a fifth of a whole call on cookies, redirects, tracing, a task for the body and a new
    `ClientRequest`. The session must have no proxy, cookies or default headers. No redirect is followed.
    """

    connection_key = cached_property(aiohttp.ClientRequest.connection_key.fget)  # type: ignore[attr-defined]

    def __init__(self, session: aiohttp.ClientSession, url: URL, read_bytes: int, header_bytes: int) -> None:
        super().__init__("POST", url, session=session)
        self.target = url
        assert session.connector
        self._connect = partial(session.connector.connect, self, [], session.timeout)
        self._line = f"POST {url.raw_path_qs} HTTP/1.1"
        self._read_bytes, self._header_bytes = read_bytes, header_bytes

    async def post(self, headers: Mapping[str, str], body: bytes) -> aiohttp.ClientResponse:
        """The headers and the body go out in one write, since a write costs more than anything else here."""
        sent = self.headers.copy()
        sent.update(headers)
        sent["Content-Length"] = str(len(body))
        try:
            connection = await self._connect()
        except TimeoutError:
            raise aiohttp.ConnectionTimeoutError from None
        protocol, response = connection.protocol, None
        assert protocol is not None
        try:
            protocol.set_response_params(
                read_until_eof=True, read_bufsize=self._read_bytes, max_field_size=self._header_bytes
            )
            writer = StreamWriter(protocol, self.loop)
            await writer.write_headers(self._line, sent)
            await writer.write(body, drain=False)
            response = aiohttp.ClientResponse(
                "POST",
                self.url,
                writer=None,
                continue100=None,
                timer=_NO_TIMER,
                request_info=aiohttp.RequestInfo(self.url, "POST", CIMultiDictProxy(sent), self.url),
                traces=[],
                loop=self.loop,
                session=self._session,
                stream_writer=writer,
            )
            return await response.start(connection)
        except BaseException as problem:
            if response:
                response.close()
            connection.close()
            if isinstance(problem, OSError) and not isinstance(problem, aiohttp.ClientError):
                raise aiohttp.ClientOSError(*problem.args) from None
            raise


class HeadWatcher(web.RequestHandler):
    """A client's connection that tells its subclass how the heads of its requests arrive."""

    __slots__ = ("_newest_body",)

    def __init__(self, server: web.Server, **options: Any) -> None:
        super().__init__(server, **options)
        self._newest_body: aiohttp.StreamReader = EMPTY_PAYLOAD

    def data_received(self, data: bytes) -> None:
        requests, is_body = self._request_count, not self._newest_body.is_eof()
        web.RequestHandler.data_received(self, data)
        if self._request_count != requests:
            self._newest_body = self._messages[-1][1]
            self.head_ended(len(data), len(self._messages) > 1)
        elif not is_body and data.strip():  # A line end may follow a body (RFC 9112, 2.2).
            self.head_grew(len(data))

    def head_grew(self, size: int) -> None:
        """That many bytes of a head have come, and it is not complete."""

    def head_ended(self, size: int, is_queued: bool) -> None:
        """Those bytes completed a head. `is_queued`: its request waits behind another."""


class HeadFirstResponse(web.Response):
    """A response whose headers are written by themselves: joining them to a large body would copy it."""

    _send_headers_immediately = True


class HeadWithBodyResponse(web.StreamResponse):
    """A stream whose headers go out with its first bytes, in one write."""

    _send_headers_immediately = False


def is_writing_paused(request: web.BaseRequest) -> bool:
    """Whether a write to this client would wait for it to read."""
    return request.protocol.writing_paused


def put_before_router(server: web.Server, shortcut: Shortcut) -> None:
    """The router takes a twentieth of a call, and answers `Expect` before any middleware can."""
    server.request_handler = partial(shortcut, server.request_handler)
