"""Small public JSON documents that the gateway reads from servers named in its settings."""

import asyncio
import logging
import math
import ssl
import time
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any, Generic, TypeVar

import aiohttp
import msgspec
from yarl import URL

from gateway.settings.models import MIB, CannotRun, UpstreamSettings
from gateway.upstream.identity import AUTHORIZATION, Identity
from gateway.upstream.proxies import proxy_for
from gateway.upstream.seam import Caller

log = logging.getLogger("eragate")

T = TypeVar("T")
Document = dict[str, Any]

DOCUMENT_BYTES = MIB
FETCH_SECONDS = 5
REFETCH_SECONDS = 5
"""Anyone can make the gateway want a document, so it fetches none more often than this."""

RESOURCE_METADATA = "/.well-known/oauth-protected-resource"
SERVER_METADATA = "/.well-known/oauth-authorization-server"
OPENID_METADATA = "/.well-known/openid-configuration"


class Unavailable(Exception):
    """The document may exist, but cannot be had now."""


class CachedDocument(Generic[T]):
    """The last value that `load` gave. Callers share one load, and failures are spaced out too."""

    def __init__(self, load: Callable[[], Awaitable[T]]) -> None:
        self._load = load
        self._loading: asyncio.Task[None] | None = None
        self._tried_at = self._loaded_at = -math.inf
        self._problem = ""
        self._value: T

    async def get(self, fresh_seconds: float, usable_seconds: float) -> T:
        """Reloads a value older than `fresh_seconds`; if that fails, serves it up to `usable_seconds`."""
        now = time.monotonic()
        age = now - self._loaded_at
        if age > fresh_seconds:
            if self._loading is None and now - self._tried_at > REFETCH_SECONDS:
                self._loading = asyncio.create_task(self._reload())
            # After one failure, the old value serves without waiting for a server that may hang.
            if self._loading and (age > usable_seconds or not self._problem):
                await asyncio.shield(self._loading)
        if now - self._loaded_at > usable_seconds:
            raise Unavailable(self._problem)
        return self._value

    async def newest(self) -> T:
        """The value, loaded within the last `REFETCH_SECONDS`. Otherwise this raises `Unavailable`."""
        return await self.get(REFETCH_SECONDS, REFETCH_SECONDS)

    async def _reload(self) -> None:
        try:
            self._value, self._problem = await self._load(), ""
            self._loaded_at = self._tried_at = time.monotonic()
        except Unavailable as problem:
            self._problem, self._tried_at = str(problem), time.monotonic()
            log.warning("%s", problem)
        finally:
            self._loading = None


def trusting(ca_file: Path | None) -> ssl.SSLContext | bool:
    """aiohttp's `ssl` argument: trust the authorities in `ca_file`, or else the system's."""
    try:
        return ssl.create_default_context(cafile=ca_file) if ca_file else True
    except OSError as problem:
        raise CannotRun(f"Cannot use the ca_file {ca_file}: {problem}") from None


def origin_headers(upstream: UpstreamSettings) -> dict[str, str]:
    """An upstream's own headers without its token. An access proxy wants them on its whole origin."""
    headers = Identity(upstream, False, None).headers_for(Caller())
    return {name: value for name, value in headers.items() if name != AUTHORIZATION}


def server_metadata_urls(issuer: str) -> list[str]:
    """Where an issuer's metadata may be (2026-07-28, basic/authorization/authorization-server-discovery)."""
    url = URL(issuer)
    origin, path = str(url.origin()), url.raw_path.rstrip("/")
    return [origin + SERVER_METADATA + path, origin + OPENID_METADATA + path, origin + path + OPENID_METADATA]


async def first_document(
    urls: Iterable[str], key: str, tls: ssl.SSLContext | bool, headers: dict[str, str] | None = None
) -> Document | None:
    """The first JSON object that has `key`. No redirect is followed."""
    forbidden = None
    for url in dict.fromkeys(urls):
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                status, body = await _fetch(url, tls, {**(headers or {}), "Accept": "application/json"})
        except (aiohttp.ClientError, TimeoutError, ValueError) as problem:
            raise Unavailable(f"Cannot read {url}: {str(problem) or 'no answer in time'}") from None
        if status == 403:
            forbidden = url
        try:
            document = msgspec.json.decode(body.decode("utf-8-sig"), type=Document)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            continue
        if key in document:
            return document
    if forbidden:  # It is no failure, since AWS answers so for a document that does not exist.
        log.warning("Cannot read %s: HTTP 403", forbidden)
    return None


async def _fetch(url: str, tls: ssl.SSLContext | bool, headers: dict[str, str]) -> tuple[int, bytes]:
    async with (
        aiohttp.ClientSession(proxy=proxy_for(URL(url))) as session,  # trust_env would send ~/.netrc too.
        session.get(url, ssl=tls, allow_redirects=False, headers=headers) as response,
    ):
        if response.status >= 500 or response.status == 429:
            raise ValueError(f"HTTP {response.status}")
        body = bytearray()
        while response.status == 200 and (chunk := await response.content.readany()):
            body += chunk
            if len(body) > DOCUMENT_BYTES:
                raise ValueError(f"it is larger than {DOCUMENT_BYTES} bytes")
        return response.status, bytes(body)
