"""How a client learns where to get a token: challenges and the well-known OAuth documents."""

import logging
import re
from collections.abc import Iterator
from typing import Protocol

from aiohttp import web
from yarl import URL

from gateway.front.auth.documents import (
    RESOURCE_METADATA,
    SERVER_METADATA,
    CachedDocument,
    Document,
    Unavailable,
    first_document,
    origin_headers,
    server_metadata_urls,
    trusting,
)
from gateway.front.auth.gate import Verifier
from gateway.protocol.headers import JSON
from gateway.protocol.jsonrpc import encode
from gateway.settings.models import CannotRun, Settings

log = logging.getLogger("eragate")

FRESH_SECONDS = 60
USABLE_SECONDS = 3600

_PARAMETER = re.compile(r'([\w-]+)\s*=\s*("(?:[^"\\]|\\.)*"|[^\s,]*)')


class Discovery(Protocol):
    """The challenge and the OAuth documents of one mount."""

    def challenge(self, header: str, metadata_url: str) -> str:
        """The `WWW-Authenticate` header for a client that can read the metadata at `metadata_url`."""

    async def resource_metadata(self, resource: str) -> web.Response | None:
        """The resource's metadata (RFC 9728), naming the gateway `resource`. It may raise `Unavailable`."""

    async def server_metadata(self) -> web.Response | None:
        """The issuer's metadata (RFC 8414), which 2025-03-26 clients seek on the MCP server's own origin."""


def open_discovery(settings: Settings, verifier: Verifier | None) -> Discovery:
    return _OwnDiscovery(settings, verifier) if verifier else _ServersDiscovery(settings)


class _OwnDiscovery:
    """Discovery where the gateway verifies tokens. Fixed tokens have no issuer, and so no metadata."""

    def __init__(self, settings: Settings, verifier: Verifier) -> None:
        self._auth = settings.auth
        self._verifier = verifier

    def challenge(self, header: str, metadata_url: str) -> str:
        return _pointing_at(metadata_url, header) if self._auth.issuer else header

    async def resource_metadata(self, resource: str) -> web.Response | None:
        if self._auth.issuer is None:
            return None
        document = {
            "resource": resource,
            "authorization_servers": [await self._issuer_name()],
            "bearer_methods_supported": ["header"],
        }
        scopes = self._auth.advertised_scopes
        return _serve({**document, "scopes_supported": scopes} if scopes else document)

    async def server_metadata(self) -> web.Response | None:
        return _serve(await self._verifier.metadata())

    async def _issuer_name(self) -> object:
        """The issuer as its own metadata spells it, since clients compare the two letter by letter."""
        try:
            metadata = await self._verifier.metadata()
        except Unavailable:
            metadata = None
        return metadata["issuer"] if metadata else self._auth.issuer


class _ServersDiscovery:
    """Discovery where the server verifies tokens. The documents are its own, read from its origin alone."""

    def __init__(self, settings: Settings) -> None:
        upstreams = settings.upstreams.values()
        self._servers = [(URL(each.url), trusting(each.ca_file), each) for each in upstreams if each.url]
        self._advertised_paths: list[str] = []
        self._resource = CachedDocument(self._load_resource)
        self._server = CachedDocument(self._load_server)
        self._warned = False

    def challenge(self, header: str, metadata_url: str) -> str:
        pointer = _find_pointer(header)
        if pointer is None:
            return header
        if not self._advertised_paths:
            # What was looked for at the well-known paths alone is forgotten.
            self._resource = CachedDocument(self._load_resource)
        self._advertised_paths = ["/" + pointer[2].strip('"').split("://", 1)[-1].partition("/")[2]]
        return _pointing_at(metadata_url, header)

    async def resource_metadata(self, resource: str) -> web.Response | None:
        document = await self._resource.get(FRESH_SECONDS, USABLE_SECONDS)
        if document is None:
            # A server of 2025-03-26 is its own authorization server, but the gateway's origin is not.
            server = await self._server.get(FRESH_SECONDS, USABLE_SECONDS)
            return _serve(server and {"resource": resource, "authorization_servers": [server["issuer"]]})
        stated = str(document["resource"]).rstrip("/")
        if f"{resource}/".startswith(f"{stated}/"):
            return _serve(document)
        if not self._warned and not stated.startswith(f"{resource}/"):
            self._warned = True
            log.warning(
                "The server calls itself %r, but clients will get tokens for %r: it must accept those",
                stated,
                resource,
            )
        # Clients reject metadata about another URL than the one they called (RFC 9728, 3.3).
        unsigned = {name: value for name, value in document.items() if name != "signed_metadata"}
        return _serve({**unsigned, "resource": resource})

    async def server_metadata(self) -> web.Response | None:
        if document := await self._server.get(FRESH_SECONDS, USABLE_SECONDS):
            return _serve(document)
        resource = await self._resource.get(FRESH_SECONDS, USABLE_SECONDS) or {}
        try:
            location = server_metadata_urls(resource["authorization_servers"][0])[0]
        except (LookupError, TypeError, ValueError):
            return None
        return web.Response(status=307, headers={"Location": location})

    async def _load_resource(self) -> Document | None:
        return await self._load("resource", RESOURCE_METADATA, *self._advertised_paths)

    async def _load_server(self) -> Document | None:
        return await self._load("issuer", SERVER_METADATA)

    async def _load(self, key: str, well_known: str, *first_paths: str) -> Document | None:
        failure = None
        for url, tls, upstream in self._servers:
            paths = [*first_paths, *_places_of(well_known, url)]
            try:
                urls = [f"{url.origin()}{path}" for path in paths]
                if document := await first_document(urls, key, tls, origin_headers(upstream)):
                    return document
            except (Unavailable, CannotRun) as problem:
                failure = Unavailable(str(problem))
        if failure:
            raise failure
        return None


def _places_of(well_known: str, server: URL) -> Iterator[str]:
    """The standard paths of a document, then those under each prefix of the server's path.

    A server behind a prefix, such as a stage of AWS API Gateway, can publish nothing at its origin's root.
    """
    segments = server.raw_path.rstrip("/").split("/")
    for length in range(1, len(segments) + 1):
        prefix = "/".join(segments[:length])
        yield "/".join([prefix + well_known, *segments[length:]])
        yield prefix + well_known


def _find_pointer(header: str) -> re.Match[str] | None:
    return next(
        (each for each in _PARAMETER.finditer(header) if each[1].lower() == "resource_metadata"), None
    )


def _pointing_at(metadata_url: str, header: str) -> str:
    parameter = f'resource_metadata="{metadata_url}"'
    if pointer := _find_pointer(header):
        return header[: pointer.start()] + parameter + header[pointer.end() :]
    return f"{header}, {parameter}" if "=" in header else f"{header} {parameter}"


def _serve(document: Document | None) -> web.Response | None:
    return web.Response(body=encode(document), content_type=JSON) if document else None
