"""A failure with its cause as data, from where it happens to the client, the log and the status page."""

from typing import Literal

from msgspec import Struct

Outcome = Literal["ok", "tool_error", "refused", "failed", "unanswered", "denied", "cancelled"]
"""How a call ended.

- `tool_error`: a result with `isError`
- `refused`: a JSON-RPC error that blames the request
- `failed`: the server, the store or the gateway broke down
- `unanswered`: the client could not or did not give the input that was needed
- `denied`: credentials were refused
"""

Remedy = Literal[
    "command",
    "capability",
    "browser",
    "tool_list",
    "host",
    "origin",
    "server_host",
    "unreachable",
    "upstream_url",
    "client_url",
    "version",
    "no_token",
    "token",
    "session",
    "answer",
    "store",
    "limit",
    "trace",
]
"""What the operator should look at. `gateway.telemetry.causes` has the advice for each."""


class Cause(Struct, frozen=True, gc=False):
    """Why a request failed."""

    words: str
    """The gateway's own, which may be logged."""
    remedy: Remedy = "trace"
    quoted: str = ""
    """What a client is told after `words`. It may hold a peer's words, which can repeat arguments."""
    is_servers: bool = False
    """The client gets the server's own error or result, whose words are in `quoted`."""
    id: str = ""
    """What the client's error and the log's line have in common."""

    def __str__(self) -> str:
        return self.words


class Fault(Exception):
    """A failure that is foreseen. Its text is fit for a client: it holds no token and no raw body."""

    remedy: Remedy = "trace"
    outcome: Outcome | None = None
    """None: it follows from the error's code."""
    is_reported = False
    """A call's report has it, so a transport must not log it again as a refusal."""

    def __init__(self, words: str, remedy: Remedy | None = None, quoted: str = "") -> None:
        super().__init__(words + quoted)
        self.cause = Cause(words, remedy or self.remedy, quoted)
