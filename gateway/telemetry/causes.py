"""The cause of a server's failure, in words that may be logged, and the advice for each remedy."""

import re
from typing import NamedTuple

from gateway.protocol import errors
from gateway.protocol.faults import Cause, Remedy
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

    cause: Cause = Cause("")


def cause_of(response: Response) -> Cause | None:
    """Why a call failed. None if the response is a success."""
    if isinstance(response, Failure):
        return response.cause
    if outcome_of(response) == "ok":
        return None
    if (error := response.error) is None:
        content = bytes(memoryview((response.result or {}).get("content", b""))[:_READ_BYTES])
        if NO_BROWSER.encode() in content:
            return Cause(NO_BROWSER, "browser")
        if _SAYS_UNKNOWN_TOOL.search(content):
            return Cause(UNKNOWN_TOOL, "tool_list")
        return Cause("The tool reported an error")
    meaning = _MEANINGS.get(error.code, "The server refused the request")
    remedy: Remedy = "version" if error.code == errors.UNSUPPORTED_VERSION else "trace"
    data = bytes(memoryview(error.data)[:_READ_BYTES]) if error.data else b""
    if error.code == errors.MISSING_CAPABILITY or b'"requiredCapabilities"' in data:
        needed = b", ".join(_CAPABILITY.findall(data)).decode() or "something"
        meaning, remedy = f"The server needs {needed}, a capability that this client lacks", "capability"
    elif _SAYS_UNKNOWN_TOOL.search(error.message[:_READ_BYTES].encode(errors="replace")):
        meaning, remedy = UNKNOWN_TOOL, "tool_list"
    return Cause(f"{meaning} (error {error.code})", remedy)


class Advice(NamedTuple):
    """What to do, and the section of docs/troubleshooting.md that says more."""

    words: str
    section: str


ADVICE: dict[Remedy, Advice] = {
    "command": Advice(
        "Read the log's lines that start with server:, or run eragate check.", "the-servers-command-fails"
    ),
    "capability": Advice(
        "For elicitation, serve with --ask. For roots, set roots.fallback.", "the-client-lacks-a-capability"
    ),
    "browser": Advice("Set BROWSER for eragate, or use --ask link.", "the-client-lacks-a-capability"),
    "tool_list": Advice("Have the client list the tools again.", "the-server-has-no-such-tool"),
    "host": Advice("Add the name to http.allowed_hosts.", "a-host-or-origin-is-refused"),
    "origin": Advice("Add the origin to http.allowed_origins.", "a-host-or-origin-is-refused"),
    "server_host": Advice(
        "Add the host of the upstream's url to the server's own allowed hosts.", "a-host-or-origin-is-refused"
    ),
    "unreachable": Advice(
        "Start the server, or correct its url. eragate check tries it.", "the-server-cannot-be-reached"
    ),
    "upstream_url": Advice("Correct the path in the upstream's url.", "the-upstreams-url-is-wrong"),
    "client_url": Advice(
        "Give the client a URL that start-up printed. For HTTP+SSE it ends in /sse.",
        "the-clients-url-or-transport-is-wrong",
    ),
    "version": Advice("Update the client, or correct the upstream's era.", "the-protocol-version-is-refused"),
    "no_token": Advice(
        "Give the upstream token_env or login = true, or have the client send a token.", "a-token-is-refused"
    ),
    "token": Advice(
        "Check the token that the cause names: the caller's, or the upstream's own.", "a-token-is-refused"
    ),
    "session": Advice("Reconnect the client. --store keeps sessions.", "the-session-is-unknown"),
    "answer": Advice("See what the client answered, with --trace.", "a-question-is-not-answered"),
    "store": Advice("Check the store. /readyz names its problem.", "the-store-fails"),
    "limit": Advice("Raise the setting that the cause names.", "a-limit-is-reached"),
    "trace": Advice("See the messages themselves, with --trace.", "any-other-failure"),
}
