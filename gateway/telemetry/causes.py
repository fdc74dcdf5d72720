"""Why a request failed, in words that may be logged, and what helps.

A server's or a client's own words can quote arguments, so a cause holds only codes and the gateway's words.
"""

import re
from typing import NamedTuple

from gateway.protocol import errors
from gateway.protocol.jsonrpc import Response
from gateway.telemetry.report import outcome_of

UNKNOWN_TOOL = "The server has no tool of this name"
NO_BROWSER = "eragate could not open a browser"
_READ_BYTES = 300

_SAYS_UNKNOWN_TOOL = re.compile(rb"(?:^|\"|\d: )(?:unknown tool\b|tool \S+ not found)", re.IGNORECASE)
"""How the specification and the official SDKs word an unknown tool, which has no error code of its own."""
_CAPABILITY = re.compile(rb'"(elicitation|sampling|roots|extensions)"\s*:')
_MEANINGS = {
    errors.PARSE_ERROR: "The request is not JSON",
    errors.INVALID_REQUEST: "The request is not valid",
    errors.METHOD_NOT_FOUND: "The server has no such method",
    errors.INVALID_PARAMS: "The request's parameters were refused",
    errors.INTERNAL_ERROR: "The server failed",
    errors.HEADER_MISMATCH: "A header does not match the body",
    errors.UNSUPPORTED_VERSION: "The server refused the protocol version",
}


class Failure(Response, gc=False):
    """A response that the gateway itself makes of a failure. It carries its cause to the call's report."""

    cause: str = ""


def cause_of(response: Response) -> str:
    """Why a call failed, in words that may be logged. Empty if the response is a success."""
    if isinstance(response, Failure):
        return response.cause
    if outcome_of(response) == "ok":
        return ""
    if (error := response.error) is None:
        content = bytes(memoryview((response.result or {}).get("content", b""))[:_READ_BYTES])
        if NO_BROWSER.encode() in content:
            return NO_BROWSER
        return UNKNOWN_TOOL if _SAYS_UNKNOWN_TOOL.search(content) else "The tool reported an error"
    meaning = _MEANINGS.get(error.code, "The server refused the request")
    data = bytes(memoryview(error.data)[:_READ_BYTES]) if error.data else b""
    if error.code == errors.MISSING_CAPABILITY or b'"requiredCapabilities"' in data:
        needed = b", ".join(_CAPABILITY.findall(data)).decode() or "something"
        meaning = f"The server needs {needed}, a capability that this client lacks"
    elif _SAYS_UNKNOWN_TOOL.search(error.message[:_READ_BYTES].encode(errors="replace")):
        meaning = UNKNOWN_TOOL
    return f"{meaning} (error {error.code})"


def first_clause(message: str) -> str:
    """The part of one of the gateway's errors that is its own. What it quotes follows a colon or a stop."""
    return re.split(r"[:.] ", message, maxsplit=1)[0]


class Remedy(NamedTuple):
    """What to do about a cause, and the section of docs/troubleshooting.md that says more."""

    advice: str
    section: str


_REMEDIES = {
    r"^Cannot start the server|^The server's process|^The server answers neither": Remedy(
        "Read the log's lines that start with server:, or run eragate check.", "the-servers-command-fails"
    ),
    r"capability that this client lacks|client's MCP version": Remedy(
        "For elicitation, serve with --ask. For roots, set roots.fallback.", "the-client-lacks-a-capability"
    ),
    NO_BROWSER: Remedy("Set BROWSER for eragate, or use --ask link.", "the-client-lacks-a-capability"),
    UNKNOWN_TOOL: Remedy("Have the client list the tools again.", "the-server-has-no-such-tool"),
    r"^Host ": Remedy("Add the name to http.allowed_hosts.", "a-host-or-origin-is-refused"),
    r"^Origin ": Remedy("Add the origin to http.allowed_origins.", "a-host-or-origin-is-refused"),
    r"^The server answered HTTP 421": Remedy(
        "Add the host of the upstream's url to the server's own allowed hosts.", "a-host-or-origin-is-refused"
    ),
    r"^Cannot reach the server|connection to the server broke": Remedy(
        "Start the server, or correct its url. eragate check tries it.", "the-server-cannot-be-reached"
    ),
    r"^The server answered HTTP (?:3..|404|405)": Remedy(
        "Correct the path in the upstream's url.", "the-upstreams-url-is-wrong"
    ),
    r"^Not found|^This path takes|needs a session|^Accept must|^Content-Type must|no such server": Remedy(
        "Give the client a URL that start-up printed. For HTTP+SSE it ends in /sse.",
        "the-clients-url-or-transport-is-wrong",
    ),
    r"(?i)protocol.version|is not served to this client": Remedy(
        "Update the client, or correct the upstream's era.", "the-protocol-version-is-refused"
    ),
    r"sent no token": Remedy(
        "Give the upstream token_env or login = true, or have the client send a token.", "a-token-is-refused"
    ),
    r"token|credentials": Remedy(
        "Check the token that the cause names: the caller's, or the upstream's own.", "a-token-is-refused"
    ),
    r"(?i)send initialize": Remedy("Reconnect the client. --store keeps sessions.", "the-session-is-unknown"),
    r"^The client (?:did not answer|gave no|left out)|client's roots|still wants input": Remedy(
        "See what the client answered, with --trace.", "a-question-is-not-answered"
    ),
    r"session store": Remedy("Check the store. /readyz names its problem.", "the-store-fails"),
    r"limits\.": Remedy("Raise the setting that the cause names.", "a-limit-is-reached"),
}
_OTHERWISE = Remedy("See the messages themselves, with --trace.", "any-other-failure")


def remedy_for(cause: str) -> Remedy:
    return next((remedy for words, remedy in _REMEDIES.items() if re.search(words, cause)), _OTHERWISE)
