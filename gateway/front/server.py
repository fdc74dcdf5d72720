"""The HTTP servers for clients and for operators. Every MCP route is behind the gate."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from gateway.front.auth.discovery import Discovery
from gateway.front.auth.documents import RESOURCE_METADATA, SERVER_METADATA, Unavailable
from gateway.front.auth.sites import MCP_PATH, SSE_PATH, is_loopback, public_base
from gateway.front.connections import (
    HttpListener,
    OpenConnections,
    connection_of,
    listen,
    raise_descriptor_limit,
    to_router,
)
from gateway.front.entrance import Accounts, Admissions, CurrentEntrance, ProtectedResource, renewing_tls
from gateway.front.failures import EXPECTED_FAILURES
from gateway.front.http import Endpoint, Refusal, RefusalResponse, refusal_for, too_many_connections
from gateway.protocol.faults import Cause
from gateway.protocol.headers import SESSION_HEADER, VERSION_HEADER
from gateway.settings.models import Address, Settings
from gateway.telemetry.refusals import http_refusal
from gateway.telemetry.report import RefusalObserver
from gateway.upstream.seam import Caller

log = logging.getLogger("eragate")

PREFLIGHT_SECONDS = 7200

_EXPOSED_HEADERS = f"{SESSION_HEADER}, {VERSION_HEADER}, WWW-Authenticate, Retry-After"
_ALLOWED_ORIGIN = web.RequestKey("allowed_origin", str)
"""The origin that may read whatever answers a request, a stream or an error too."""

_Place = tuple[dict[str, Endpoint], ProtectedResource]
"""Where a path leads: the endpoints by HTTP method, and the mount's gate and discovery."""


class Front:
    """The listener for clients, with its routes behind the gate. Add routes and pages, then `start`."""

    def __init__(
        self, entrance: CurrentEntrance, is_proved: Callable[[Caller], bool] = lambda _: False
    ) -> None:
        self.entrance = entrance
        self.accounts = Accounts(entrance, is_proved)
        self.admissions = Admissions(entrance)
        self.readiness_checks: list[Callable[[], str | None]] = []
        """Each gives a reason why `/readyz` should fail, or None."""
        self.refused: RefusalObserver = lambda _: None
        """Is told of each request that is turned away."""
        self.url = ""
        """The root URL on the bound address, once started."""
        self.posts_begun = self.posts_ended = 0
        """POSTs are counted for draining, which also waits for handshakes, answers and unread bodies."""
        self._endpoints: dict[str, dict[str, Endpoint]] = {}
        self._pages: list[web.RouteDef] = []
        self._listener: HttpListener | None = None
        self._accepting = True

    @property
    def base_url(self) -> str:
        """The root URL as people reach it: `http.public_url`, or else `url`."""
        return public_base(self.entrance().settings) or self.url

    @cached_property
    def connections(self) -> OpenConnections:
        """Those of HTTP and WebSocket clients. Only a gateway that listens raises its descriptor limit."""
        return OpenConnections(lambda: self.entrance().settings.limits, raise_descriptor_limit())

    def route(self, method: str, path: str, endpoint: Endpoint) -> None:
        """Serve the path on every mount."""
        self._endpoints.setdefault(path.rstrip("/"), {})[method] = endpoint

    def add_pages(self, routes: list[web.RouteDef]) -> None:
        self._pages += [_host_checked(route, self.entrance) for route in routes]

    async def start(self) -> Address:
        app = web.Application()
        app.on_response_prepare.append(self._finish_headers)
        app.add_routes(self._pages)
        app.router.add_get("/healthz", self._health)
        app.router.add_get("/readyz", self._readiness)
        for document in (RESOURCE_METADATA, SERVER_METADATA):
            app.router.add_route("*", document + "{path:(/.*)?}", self._well_known)
        app.router.add_route("*", "/{path:.*}", self._route)
        settings, tls = self.entrance().settings, renewing_tls(self.entrance)
        self._listener = await listen(
            app, settings.listen, "listen", tls, settings.workers > 1, self._enter, self.connections
        )
        self.url = self._listener.url
        warn_if_exposed(self._listener.address, settings)
        return self._listener.address

    async def stop_accepting(self) -> None:
        """Open connections are still served, but each ends after its next response."""
        self._accepting = False
        if self._listener:
            await self._listener.stop_accepting()

    async def close(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            await listener.close()
        await self.admissions.close()

    def _enter(self, router: Handler, request: web.Request) -> Awaitable[web.StreamResponse]:
        """Sees every request first. A usual one skips aiohttp's router and `_finish_headers`, for speed."""
        is_usual = self._accepting and "Origin" not in request.headers and "Expect" not in request.headers
        if is_usual and (place := self._locate(request.rel_url.path_safe)):
            return self._dispatch(place, request)
        return to_router(router, request)

    def _locate(self, path: str) -> _Place | None:
        """Where a path leads. A final slash is ignored: on a redirect, clients drop the body or the token."""
        prefix, _, last = path.removesuffix("/").rpartition("/")
        if prefix == "/":
            return None
        endpoints, resource = self._endpoints.get("/" + last), self.entrance().resources.get(prefix[1:])
        return None if endpoints is None or resource is None else (endpoints, resource)

    async def _route(self, request: web.Request) -> web.StreamResponse:
        if place := self._locate(request.rel_url.path_safe):
            return await self._dispatch(place, request)
        mounts = self.entrance().resources
        paths = [MCP_PATH] * ("" in mounts) + [f"/NAME{MCP_PATH}, for the server NAME"] * any(mounts)
        cause = Cause(f"Not found. The MCP endpoint is {', or '.join(paths)}", "client_url")
        if request.path.removeprefix("/").partition("/")[0] in self.entrance().settings.unserved:
            cause = Cause("This server's entry is broken; the gateway's log says why", "command")
        self.refused(report := http_refusal(cause, 404, *_described_request(request)))
        return web.Response(status=404, text=f"{cause} (error id {report.id})\n")

    def _note_refusal(self, request: web.Request, response: RefusalResponse, caller: Caller | None) -> None:
        report = http_refusal(response.cause, response.status, *_described_request(request))
        report.principal = caller.principal if caller else None
        report.tool = response.tool or report.tool
        self.refused(report)
        if response.cause:
            response.show_id(report.id)

    async def _dispatch(self, place: _Place, request: web.Request) -> web.StreamResponse:
        headers, method, connection = request.headers, request.method, connection_of(request)
        endpoints, resource = place
        gate, caller = resource.gate, None
        self.posts_begun += method == "POST"
        try:
            if origin := headers.get("Origin"):
                gate.sites.check_origin(origin)
                request[_ALLOWED_ORIGIN] = origin
            gate.sites.host(headers, request.remote)
            if method not in endpoints:
                methods = ", ".join([*endpoints, "OPTIONS"])
                if method == "OPTIONS":
                    return _preflight(request, methods)
                raise Refusal(405, f"This path takes {methods}", {"Allow": methods}, remedy="client_url")
            caller = self.accounts.attach(await gate.identify(headers), request.remote)
            if not connection.claim(caller.account, method):
                raise too_many_connections(connection.all_open)
            response = await endpoints[method](request, caller)
            if type(response) is RefusalResponse:
                self._note_refusal(request, response, caller)
        except (Refusal, *EXPECTED_FAILURES) as problem:
            response = refusal_for(problem)
            self._note_refusal(request, response, caller)
            if response.needs_challenge:
                base_url = gate.sites.base_url(headers, request.remote)
                resource.add_challenge(response, base_url, _resource_of(request.rel_url.path_safe))
            if connection.is_past_limit:
                _end_connection(response)
        finally:
            self.posts_ended += method == "POST"
        if not self._accepting and not response.prepared:
            _end_connection(response)
        return response

    async def _finish_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if "Origin" in request.headers and (origin := request.get(_ALLOWED_ORIGIN)):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = _EXPOSED_HEADERS
            response.headers.add("Vary", "Origin")
        if not self._accepting:
            _end_connection(response)

    async def _well_known(self, request: web.Request) -> web.StreamResponse:
        request[_ALLOWED_ORIGIN] = "*"
        if request.method == "OPTIONS":
            return _preflight(request, "GET, OPTIONS")
        try:
            if request.method not in ("GET", "HEAD"):
                raise Refusal(405, "This path takes GET", {"Allow": "GET, OPTIONS"}, remedy="client_url")
            base = self.entrance().sites.base_url(request.headers, request.remote)
            path = request.match_info["path"].rstrip("/")
            found = self._described(path) or self._described(path.removeprefix(URL(base).path.rstrip("/")))
            if found is None:
                response = None
            elif request.path.startswith(SERVER_METADATA):
                response = await found[0].server_metadata()
            else:
                response = await found[0].resource_metadata(base + found[1])
        except Refusal as refusal:
            return refusal.response()
        except Unavailable:
            return Refusal(502, "The OAuth metadata cannot be read now: see the gateway's log").response()
        return Refusal(404, "There is no such OAuth metadata").response() if response is None else response

    def _described(self, path: str) -> tuple[Discovery, str] | None:
        """Whose metadata the path after a well-known name means (RFC 9728, 3.1), and its resource's path."""
        if place := self._locate(path):
            return place[1].discovery, _resource_of(path)
        root = self.entrance().resources.get(path[1:])
        return (root.discovery, path) if root else None

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _readiness(self, request: web.Request) -> web.Response:
        problems = [problem for check in self.readiness_checks if (problem := check())]
        return web.Response(status=503 if problems else 200, text="\n".join(problems or ["ready"]) + "\n")


def _described_request(request: web.Request) -> tuple[str, str, Mapping[str, str], str | None]:
    return request.method, request.rel_url.raw_path, request.headers, request.remote


def _resource_of(path: str) -> str:
    """The path of a route's OAuth resource. Clients refuse metadata about a URL that they were not given.

    That is RFC 9728, 3.3. An HTTP+SSE client is given `/sse`, and posts its messages with the same token.
    """
    prefix, _, last = path.removesuffix("/").rpartition("/")
    return prefix + (MCP_PATH if f"/{last}" == MCP_PATH else SSE_PATH)


def _end_connection(response: web.StreamResponse) -> None:
    response.force_close()
    response.headers["Connection"] = "close"


def warn_if_exposed(address: Address, settings: Settings) -> None:
    if is_loopback(address.host):
        return
    auth = settings.auth
    then = "(auth.allow_anyone)" if auth.allow_anyone else "unless the server refuses them"
    who = {
        "forward": f"auth.mode is forward, so anyone who connects gets in {then}",
        "tokens": f"only the tokens of {', '.join({**auth.tokens_env, **auth.tokens_file})} get in",
        "jwt": f"anyone gets in who has a token for this gateway from {auth.issuer}",
    }[auth.mode]
    clear = (
        "" if settings.http.tls_cert_file else "; traffic to this port is not encrypted (http.tls_cert_file)"
    )
    log.warning("%s is open to other machines: %s%s", address, who, clear)


def _preflight(request: web.Request, methods: str) -> web.Response:
    headers = {
        "Allow": methods,
        "Access-Control-Allow-Methods": methods,
        "Access-Control-Max-Age": str(PREFLIGHT_SECONDS),
    }
    # Mcp-Param-* names cannot be listed ahead, and "*" would not cover Authorization.
    if (wanted := request.headers.get("Access-Control-Request-Headers")) and wanted.isascii():
        headers["Access-Control-Allow-Headers"] = wanted
    return web.Response(status=204, headers=headers)


def _host_checked(route: web.RouteDef, entrance: CurrentEntrance) -> web.RouteDef:
    """A route for browsers or operators, which takes no bearer token."""

    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            entrance().sites.host(request.headers, request.remote)
        except Refusal as refusal:
            return web.Response(status=refusal.status, text=f"{refusal}\n")
        return await route.handler(request)

    return web.RouteDef(route.method, route.path, handle, route.kwargs)


async def serve_admin(
    address: Address, routes: list[web.RouteDef], entrance: CurrentEntrance
) -> HttpListener:
    """The operator's listener: the status page and the metrics."""
    app = web.Application()
    app.add_routes(_host_checked(route, entrance) for route in routes)
    listener = await listen(app, address, "admin", renewing_tls(entrance))
    if not is_loopback(address.host):
        log.warning("Anyone who can reach %s can read the status page and the metrics", listener.address)
    return listener
