"""Cross-origin headers, for the origins that the gate has allowed."""

from aiohttp import web

from gateway.protocol.headers import SESSION_HEADER, VERSION_HEADER

PREFLIGHT_SECONDS = 7200

_EXPOSED_HEADERS = f"{SESSION_HEADER}, {VERSION_HEADER}, WWW-Authenticate, Retry-After"
_ALLOWED_ORIGIN = web.RequestKey("allowed_origin", str)


def allow(request: web.Request, origin: str) -> None:
    """Whatever answers this request, a stream or an error too, may be read by `origin`."""
    request[_ALLOWED_ORIGIN] = origin


def preflight(request: web.Request, methods: str) -> web.Response:
    headers = {
        "Allow": methods,
        "Access-Control-Allow-Methods": methods,
        "Access-Control-Max-Age": str(PREFLIGHT_SECONDS),
    }
    # Mcp-Param-* names cannot be listed ahead, and "*" would not cover Authorization.
    if (wanted := request.headers.get("Access-Control-Request-Headers")) and wanted.isascii():
        headers["Access-Control-Allow-Headers"] = wanted
    return web.Response(status=204, headers=headers)


def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    if "Origin" in request.headers and (origin := request.get(_ALLOWED_ORIGIN)):
        response.headers["Access-Control-Allow-Origin"] = origin
        response.headers["Access-Control-Expose-Headers"] = _EXPOSED_HEADERS
        response.headers.add("Vary", "Origin")
