"""The cause of a failure in words that may be logged, the id that leads to it, and each remedy's advice."""

import re
from contextlib import suppress
from secrets import token_hex
from typing import NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from gateway.protocol import errors
from gateway.protocol.errors import RpcError
from gateway.protocol.faults import Cause, Remedy
from gateway.protocol.jsonrpc import Fields, Response, field, fields, load, raw
from gateway.telemetry.report import outcome_of

UNKNOWN_TOOL = "The server has no tool of this name"
STATE_REFUSED = (
    "The server no longer accepts the state of this call: it expired while the question was open, or the "
    "server restarted and did not keep its state key. The answer was not used; make the call again"
)
ID_KEY = "eragate/errorId"
ID_IN_JSON = re.compile(rf' \(error id \w+\)|,"\w+":\{{"{ID_KEY}":"\w+"}}|,"{ID_KEY}":"\w+"'.encode())
"""All that `with_id` adds."""
_READ_BYTES = 500

_TEXT = re.compile(rb'"text"\s*:\s*"((?:[^"\\]|\\.)*)')
_DISMISSAL = re.compile(rb'"action"\s*:\s*"(cancel|decline)"')
_SAYS_BAD_ARGUMENTS = re.compile(rb"Input validation error|validation errors? for \w+Arguments")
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
    """A response that carries its cause to the call's report."""

    cause: Cause = Cause("")


def cause_of(response: Response) -> Cause | None:
    """Why a call failed. None if the response is a success."""
    if isinstance(response, Failure):
        return response.cause
    if outcome_of(response) == "ok":
        return None
    if (error := response.error) is None:
        content = bytes(memoryview((response.result or {}).get("content", b""))[:_READ_BYTES])
        said = b" ".join(_TEXT.findall(content)).decode(errors="replace")
        if _SAYS_UNKNOWN_TOOL.search(content):
            return Cause(UNKNOWN_TOOL, "tool_list", said, is_servers=True)
        did = "refused its arguments" if _SAYS_BAD_ARGUMENTS.search(content) else "reported an error"
        return Cause(f"The tool {did}", quoted=said, is_servers=True)
    meaning = _MEANINGS.get(error.code, "The server refused the request")
    remedy: Remedy = "version" if error.code == errors.UNSUPPORTED_VERSION else "trace"
    data = bytes(memoryview(error.data)[:_READ_BYTES]) if error.data else b""
    if error.code == errors.MISSING_CAPABILITY or b'"requiredCapabilities"' in data:
        needed = b", ".join(_CAPABILITY.findall(data)).decode() or "something"
        meaning, remedy = f"The server needs {needed}, a capability that this client lacks", "capability"
    elif b'"invalid_request_state"' in data:  # The reason that the official 2.x SDKs give.
        meaning = STATE_REFUSED
    elif _SAYS_UNKNOWN_TOOL.search(error.message[:_READ_BYTES].encode(errors="replace")):
        meaning, remedy = UNKNOWN_TOOL, "tool_list"
    return Cause(f"{meaning} (error {error.code})", remedy, error.message[:_READ_BYTES], is_servers=True)


def after_answers(answers: Raw | None, response: Response) -> Response:
    """The response to a call that got these answers. If it fails after a dismissal, its cause says so."""
    if answers and (cause := cause_of(response)) and (dismissal := _DISMISSAL.search(answers)):
        words = f"A question was dismissed ({dismissal[1].decode()}). {cause.words}"
        cause = replace(cause, words=words, remedy="answer")
        return Failure(response.result, response.error, response.status, cause)
    return response


def identified(cause: Cause) -> Cause:
    return cause if cause.id else replace(cause, id=token_hex(4))


def with_id(response: Response) -> Failure:
    """A failed response as its client gets it, with an id that the caller must report with its cause.

    The id ends the gateway's own words. A server's stay as they are, and get it in `data` or `_meta`.
    """
    cause = identified(cause_of(response) or Cause(""))
    result, error = response.result or {}, response.error
    mark, ending = fields(**{ID_KEY: cause.id}), f" (error id {cause.id})"
    if error:
        error = replace(error, message=error.message + ending)
    with suppress(RpcError):  # `data` or `_meta` is no object.
        if cause.is_servers and response.error:
            data = field({"data": response.error.data} if response.error.data else {}, "data", Fields)
            error = replace(response.error, data=raw((data or {}) | mark))
        elif cause.is_servers:
            result = result | fields(_meta=(field(result, "_meta", Fields) or {}) | mark)
        elif not error:
            *others, last = load(result["content"])
            result = result | fields(content=[*others, last | {"text": last["text"] + ending}])
    return Failure(None if error else result, error, response.status, cause)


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
    "trace": Advice("Set log.server_errors, or see the messages with --trace.", "any-other-failure"),
}
