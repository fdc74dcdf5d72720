"""The flags that several commands share."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, get_args

import click
from pydantic import ValidationError

from gateway.app.adapter import installed
from gateway.settings.loading import describe_mistakes, load_settings
from gateway.settings.models import AskMode, CannotRun, Settings, ToolFilter, UpstreamSettings, read_secret
from gateway.settings.secrets import SECRETS

S = TypeVar("S", bound=Settings)
F = TypeVar("F", bound=Callable[..., Any])

upstream = click.option(
    "--upstream", metavar="URL", help="The server. Without it or a COMMAND: the notes handler."
)
era = click.option(
    "--era", type=click.Choice(["modern", "legacy"]), help="The server's era, to skip the probe."
)
server_command = click.argument("server_command", metavar="[-- COMMAND...]", nargs=-1)
ask = click.option(
    "--ask",
    type=click.Choice(get_args(AskMode)),
    help="How a server's question reaches the person when the client has no forms.  [default: auto]",
)
trace = click.option(
    "--trace", metavar="FILE", help="Write both wires there, arguments too. - is standard error."
)
lift = click.option("--lift", is_flag=True, help="Serve 2026-07-28 clients from legacy servers too.")
servers = click.option(
    "--servers",
    "servers_file",
    metavar="FILE",
    help="A client's file of servers: each server goes on /NAME/mcp.",
)
record = click.option("--record", metavar="FILE", help="Write real calls there, as a scenario for compare.")

allow_anyone = click.option(
    "--allow-anyone",
    is_flag=True,
    default=None,
    help="Let unchecked callers on other machines use the gateway's credentials or commands.",
)
allow_tool = click.option("--allow-tool", metavar="PATTERN", multiple=True, help="Serve only such tools.")
deny_tool = click.option("--deny-tool", metavar="PATTERN", multiple=True, help="Do not serve such tools.")


def with_tools(settings: S, allow: tuple[str, ...], deny: tuple[str, ...]) -> S:
    """The settings, narrowed by the flags for tools. A flag never brings back what a file has left out."""
    flagged = ToolFilter(allow=allow or None, deny=deny)
    return settings.model_copy(update={"tools": settings.tools.within(flagged)})


header = click.option("--header", metavar="NAME:VALUE", multiple=True, help="A header for the server.")
header_env = click.option(
    "--header-env", metavar="NAME:VARIABLE", multiple=True, help="The same, for a secret value."
)
_HEADER = re.compile(r"\s*([!#$%&'*+.^_`|~0-9A-Za-z-]+)\s*:(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}")


def read_headers(header: tuple[str, ...], header_env: tuple[str, ...]) -> dict[str, str]:
    headers = dict(_split("--header", _VARIABLE.sub(_value_of, text)) for text in header)
    for name, variable in (_split("--header-env", text) for text in header_env):
        headers[name] = read_secret(variable) or ""
    return headers


def with_headers(upstream: UpstreamSettings, headers: dict[str, str]) -> UpstreamSettings:
    """The upstream with these headers as its own, which signing in needs too. A token stays the caller's."""
    given = {name: value for name, value in headers.items() if name != "Authorization"}
    changed = {
        "headers": upstream.headers | given,
        "headers_env": {name: it for name, it in upstream.headers_env.items() if name.title() not in given},
        "forward_headers": tuple(name for name in upstream.forward_headers if name.title() not in given),
    }
    return upstream.model_copy(update=changed)


def _value_of(reference: re.Match[str]) -> str:
    """Hosts run no shell, so `${NAME}` in their arguments arrives as it was written."""
    if (value := os.environ.get(reference[1])) is None:
        raise CannotRun(f"--header: the variable {reference[1]} is not set")
    SECRETS.note_references([reference[1]])
    return value.strip()


def _split(flag: str, text: str) -> tuple[str, str]:
    match = _HEADER.fullmatch(text)
    if not match or not match[2].strip().isprintable():
        raise CannotRun(f"{flag} takes a header's name, a colon and one line of text")
    return match[1].title(), match[2].strip()


_OAUTH = (
    click.option("--client-id", metavar="ID", help="Sign in as this client, registered beforehand."),
    click.option("--client-secret-env", metavar="VARIABLE", help="The variable that holds its secret."),
    click.option("--issuer", metavar="URL", help="The only issuer to use, whatever the server lists."),
    click.option("--client-credentials", is_flag=True, help="Sign in as the client itself, with no person."),
    click.option("--client-metadata-url", metavar="URL", help="A client ID metadata document."),
    click.option("--redirect-url", metavar="URL", help="The client's registered loopback address."),
    click.option("--scope", "scopes", metavar="SCOPE", multiple=True, help="A scope to ask for."),
    click.option("--resource", metavar="NAME", help="What to ask a token for."),
    click.option(
        "--param", "params", metavar="NAME=VALUE", multiple=True, help="A parameter for the issuer."
    ),
    click.option("--assume-pkce", is_flag=True, help="Use an issuer that lists no PKCE methods."),
    click.option("--any-issuer", is_flag=True, help="Use an issuer whose metadata has another name for it."),
    click.option("--allow-http", is_flag=True, help="Send tokens without TLS."),
)


def oauth(command: F) -> F:
    """The keys of `[upstreams.NAME.oauth]`, as flags."""
    for option in reversed(_OAUTH):
        command = option(command)
    return command


def with_oauth(upstream: UpstreamSettings, flags: dict[str, Any]) -> UpstreamSettings:
    """The upstream, with the values of the `oauth` flags over its own."""
    given = {**flags, "scopes": " ".join(flags.get("scopes", ())).split()}
    if params := flags.get("params"):
        if not all(re.match(r"[^\s=]+=", text) for text in params):
            raise CannotRun("--param takes NAME=VALUE, or NAME= to leave a parameter out")
        given["params"] = upstream.oauth.params | dict(text.split("=", 1) for text in params)
    if not (given := {key: value for key, value in given.items() if value}):
        return upstream
    keys = upstream.model_dump(exclude_unset=True)
    return _upstream(keys | {"oauth": keys.get("oauth", {}) | given})


def upstream_at(url: str, config: Path | None, flags: dict[str, Any]) -> UpstreamSettings:
    """The upstream that `login` and `logout` are about."""
    upstream = _upstream({"url": url})
    if config:
        mounts = load_settings(installed().settings, config, {}).mounts().values()
        named = [each for mount in mounts for each in mount.upstreams.values() if each.url == upstream.url]
        if not named:
            raise CannotRun(f"{config} has no upstream with this URL")
        upstream = named[0]
    return with_oauth(upstream, flags)


def _upstream(keys: dict[str, Any]) -> UpstreamSettings:
    try:
        return UpstreamSettings.model_validate(keys)
    except ValidationError as invalid:
        raise CannotRun(describe_mistakes(UpstreamSettings, invalid)) from None
