"""The pooled HTTP connections to one server, with failures turned into the seam's faults."""

import asyncio
import os
import socket
import ssl
import sys
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import cached_property

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from gateway.aiohttp_internals import RepeatedPost
from gateway.protocol.errors import Error
from gateway.protocol.faults import Remedy
from gateway.settings.models import CannotRun, Limits, UpstreamSettings
from gateway.settings.secrets import SECRETS
from gateway.upstream.identity import AUTHORIZATION, Identity, RenewableToken, Renewal, read_rejection
from gateway.upstream.proxies import proxy_for
from gateway.upstream.seam import NotSent, OutcomeUnknown, UpstreamFault

KEEP_ALIVE_SECONDS = 4
"""How long an idle connection is pooled.

It is below the 5 s of uvicorn and Node: a request on a socket that is just closing has an unknown outcome.
"""
TCP_IDLE_SECONDS = 30
TCP_PROBE_SECONDS = 10
TCP_PROBES = 3
"""TCP keepalive: a connection that died without a word is noticed within 30 + 3 * 10 seconds."""
DRAIN_SECONDS = 1
LONGEST_RETRY_AFTER_SECONDS = 3600
REDIRECTS = 3
ONE_WRITE_BYTES = 1 << 15
"""A body up to this size is handed to the transport whole, with no wait for it to drain."""
HEADER_BYTES = 32768
READ_BYTES = 1 << 16
"""A reply that waits for room in the budget holds a few times this."""

if sys.platform == "darwin":
    _TCP_KEEPIDLE = socket.TCP_KEEPALIVE
else:
    _TCP_KEEPIDLE = socket.TCP_KEEPIDLE

_REMEDIES: dict[int, Remedy] = {404: "upstream_url", 405: "upstream_url", 421: "server_host"}
_TURNED_AWAY = frozenset({301, 302, 307, 308, 400, 404, 405, 406, 407, 410, 413, 414, 415, 421, 429, 431})
_BROKEN = (aiohttp.ClientError, HttpProcessingError)


class Connection:
    """A pool of HTTP connections to one server, whose failures become the seam's faults."""

    def __init__(
        self,
        settings: UpstreamSettings,
        limits: Limits,
        verified: bool,
        sign_in: RenewableToken | None = None,
    ) -> None:
        assert settings.url is not None
        self.url = settings.url
        self.sign_in = sign_in
        self._identity = Identity(settings, verified, sign_in)
        self.headers_for = self._identity.headers_for
        self._url = self._moved_to = URL(settings.url)
        self._proxy = proxy_for(self._url)
        self._limits = limits
        self._is_closed = False
        self._post: RepeatedPost | None = None
        self._draining: dict[aiohttp.ClientResponse, asyncio.TimerHandle] = {}
        try:
            self._tls = settings.ca_file and ssl.create_default_context(cafile=settings.ca_file)
        except OSError as problem:
            raise CannotRun(f"ca_file: cannot read certificates from {settings.ca_file}: {problem}") from None

    @asynccontextmanager
    async def request(
        self, method: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        with self.reading(response := await self.send(method, headers, body)):
            yield response

    @contextmanager
    def reading(self, response: aiohttp.ClientResponse) -> Iterator[None]:
        """Leaving this block with an exception closes the connection, which is how a request is cancelled."""
        try:
            yield
        except BaseException as problem:
            response.close()
            if isinstance(problem, _BROKEN):
                raise self._fault(problem) from None
            raise
        if not response.content.is_eof():
            self._drain(response)

    async def close(self) -> None:
        self._is_closed = True
        for response in list(self._draining):
            self._end_drain(response)
        await self._session.close()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        pool = aiohttp.TCPConnector(
            limit=0,
            keepalive_timeout=KEEP_ALIVE_SECONDS,
            ssl=self._tls or True,
            socket_factory=_probed_socket,
        )
        return aiohttp.ClientSession(
            connector=pool,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, connect=self._limits.connect_seconds),
            proxy=self._proxy,
            max_field_size=HEADER_BYTES,
            read_bufsize=READ_BYTES,
        )

    async def send(
        self, method: str, headers: Mapping[str, str], body: bytes | None, renewal: Renewal | None = None
    ) -> aiohttp.ClientResponse:
        """Send one request. A 401 or 403 raises, and any other response is returned.

        Only connecting has a deadline here. A response that has yet to arrive whole
        must be read under `reading`.
        """
        if self._is_closed:
            raise NotSent("The gateway is shutting down")
        if self.sign_in:
            await self.sign_in.renew_if_expired()
            if self.sign_in.authorization:
                headers = {**headers, AUTHORIZATION: self.sign_in.authorization}
            SECRETS.note_renewed(self.url, headers.get(AUTHORIZATION, ""))
        try:
            if method == "POST" and body and len(body) <= ONE_WRITE_BYTES and self._proxy is None:
                if self._post is None or self._post.target is not self._moved_to:
                    self._post = RepeatedPost(self._session, self._moved_to, READ_BYTES, HEADER_BYTES)
                response = await self._post.post(headers, body)
            else:
                response = await self._session.request(
                    method, self._moved_to, headers=headers, data=body, allow_redirects=False
                )
            if response.status >= 300:
                response = await self._follow(response, headers, body)
        except (*_BROKEN, ValueError) as problem:
            raise self._fault(problem) from None
        if response.status in (401, 403):
            challenge, sent = _challenge_in(response), headers.get(AUTHORIZATION)
            rejection = await read_rejection(response, challenge, sent, self._identity.secrets_in(headers))
            renewal = renewal or Renewal()
            if renewed := await self._identity.renewed(rejection, renewal):
                return await self.send(method, {**headers, AUTHORIZATION: renewed}, body, renewal)
            raise self._identity.fault_for(rejection)
        return response

    async def _follow(
        self, response: aiohttp.ClientResponse, headers: Mapping[str, str], body: bytes | None
    ) -> aiohttp.ClientResponse:
        """Follow 307 and 308 within the origin. aiohttp would also follow others, and take headers abroad.

        A 307 is remembered only for a final slash: any other may be meant for one caller, or for a moment.
        """
        lasts = True
        for _ in range(REDIRECTS):
            if (target := _redirect_target(response)) is None:
                break
            lasts &= response.status == 308 or _without_slash(target) == _without_slash(response.url)
            response.release()
            response = await self._session.request(
                response.method, target, headers=headers, data=body, allow_redirects=False
            )
            if lasts and response.status < 300:
                self._moved_to = target
        if response.status in (404, 410):
            self._moved_to = self._url  # The server may have moved again, and says so at the first URL.
        return response

    def _drain(self, response: aiohttp.ClientResponse) -> None:
        """Give a stream a moment to end after its answer: only then does aiohttp pool its connection."""
        loop = asyncio.get_running_loop()
        self._draining[response] = loop.call_later(DRAIN_SECONDS, self._end_drain, response)
        response.content.on_eof(lambda: self._end_drain(response))

    def _end_drain(self, response: aiohttp.ClientResponse) -> None:
        if timer := self._draining.pop(response, None):
            timer.cancel()
            response.release()  # This closes the connection if the stream has not ended.

    def _fault(self, problem: BaseException) -> UpstreamFault:
        """The fault in our own words: aiohttp's may quote the URL's query or the server's bytes."""
        if isinstance(problem, aiohttp.ClientConnectorCertificateError):
            detail = getattr(problem.certificate_error, "verify_message", "invalid")
            cause = f"its certificate is not trusted ({detail}); see ca_file"
        elif isinstance(problem, aiohttp.ClientSSLError):
            cause = "the TLS handshake failed"
        elif isinstance(problem, aiohttp.ClientConnectorDNSError):
            cause = f"the name {problem.host} does not resolve"
        elif isinstance(problem, aiohttp.ClientConnectorError):
            cause = _system_words(problem.os_error)
            if isinstance(problem, aiohttp.ClientProxyConnectionError):
                cause += " (by the proxy)"
        elif isinstance(problem, aiohttp.ClientHttpProxyError):
            cause = f"the proxy answered HTTP {problem.status}"
        elif isinstance(problem, aiohttp.ConnectionTimeoutError):
            cause = f"no connection within limits.connect_seconds ({self._limits.connect_seconds:g})"
        elif isinstance(problem, ValueError):
            return NotSent("A header holds characters that HTTP cannot carry", 400)
        elif isinstance(problem, aiohttp.ClientResponseError | HttpProcessingError):
            return OutcomeUnknown("The server's answer is not valid HTTP")
        else:
            return OutcomeUnknown(
                "The connection to the server broke before its answer was complete", remedy="unreachable"
            )
        return NotSent(
            f"Cannot reach the server at {self._url.host_port_subcomponent}: {cause}", remedy="unreachable"
        )


def _system_words(problem: OSError) -> str:
    """Why connecting failed. On Windows the errno says nothing, or "Invalid argument"."""
    if isinstance(problem, ConnectionRefusedError):
        return "Connection refused"
    if not problem.errno:
        return "the connection failed"
    return str(problem.strerror) if sys.platform == "win32" else os.strerror(problem.errno)


def _redirect_target(response: aiohttp.ClientResponse) -> URL | None:
    if response.status in (307, 308) and (location := response.headers.get("Location")):
        with suppress(ValueError):
            here, there = response.url, response.url.join(URL(location))
            if (there.scheme, there.authority) == (here.scheme, here.authority):
                return there
    return None


def _without_slash(url: URL) -> tuple[str, str]:
    return url.raw_path.rstrip("/"), url.raw_query_string


def _probed_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A socket with TCP keepalive. Nothing else can tell a quiet stream from one whose peer has vanished."""
    family, kind, protocol, _, _ = address
    probed = socket.socket(family, kind, protocol)
    probed.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    with suppress(OSError):  # A system that refuses these timings uses its own, which beats not connecting.
        probed.setsockopt(socket.IPPROTO_TCP, _TCP_KEEPIDLE, TCP_IDLE_SECONDS)
        probed.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, TCP_PROBE_SECONDS)
        probed.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, TCP_PROBES)
    return probed


def no_response_fault(response: aiohttp.ClientResponse, what: str = "no JSON-RPC response") -> UpstreamFault:
    """The fault for an HTTP response that holds no answer."""
    status = response.status
    if 300 <= status < 400:
        location = response.headers.get("Location", "").partition("?")[0]  # A query may hold a secret.
        target = SECRETS.scrub(location)[:200]
        what = f"a redirect to {target!a}, which is not followed: give the final URL"
    elif status in (404, 405):
        what += " (check the path of its URL, which is usually /mcp)"
    elif status == 421:
        what += " (add the host of its URL to the server's own allowed hosts)"
    elif status in (407, 502, 503, 504) and response.url.scheme == "http" and proxy_for(response.url):
        what += " (or the environment's proxy did; see NO_PROXY)"
    remedy: Remedy = "upstream_url" if status // 100 == 3 else _REMEDIES.get(status, "trace")
    kind = NotSent if status in _TURNED_AWAY else OutcomeUnknown
    return kind(
        f"The server answered HTTP {status} with {what}{_wait_in(response)}",
        status,
        _retry_after(response.headers),
        remedy=remedy,
    )


def with_wait(error: Error | None, response: aiohttp.ClientResponse) -> Error | None:
    """A server's error with its `Retry-After`, since no model reads a header."""
    return error and Error(error.code, error.message + _wait_in(response), error.data)


def _wait_in(response: aiohttp.ClientResponse) -> str:
    seconds = _retry_after(response.headers)
    return f" (wait {seconds:g} s before trying again)" if seconds else ""


def _challenge_in(response: aiohttp.ClientResponse) -> str | None:
    """The response's `WWW-Authenticate`, also under the name that AWS API Gateway gives it."""
    names = ("WWW-Authenticate", "x-amzn-Remapped-WWW-Authenticate")
    return ", ".join(value for name in names for value in response.headers.getall(name, ())) or None


def _retry_after(headers: Mapping[str, str]) -> float | None:
    value = headers.get("Retry-After", "").strip()
    try:
        if value.isdecimal():
            seconds = int(value)
        else:
            seconds = round(parsedate_to_datetime(value).timestamp() - time.time())
        return max(0, min(seconds, LONGEST_RETRY_AFTER_SECONDS))
    except (ValueError, OverflowError):
        return None
