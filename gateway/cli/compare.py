"""`eragate compare`: the same scenario on two arms."""

import shlex
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click
import msgspec
from msgspec import Struct
from msgspec.structs import replace
from pydantic import TypeAdapter, ValidationError
from rich.console import Console

from gateway.app.adapter import installed
from gateway.app.event_loop import run
from gateway.app.loopback_servers import gateway_to, modern_server
from gateway.app.notes_hosting import open_notes
from gateway.compare import page, paths, terminal
from gateway.compare.arm import Arm
from gateway.compare.findings import ComparisonFindings
from gateway.compare.scenario import NOTES_SCENARIO, Scenario, read_scenario
from gateway.compare.study import study
from gateway.compare.wire import ArmTarget
from gateway.login.sign_in import stored_authorization
from gateway.protocol.envelope import MODERN_VERSION
from gateway.protocol.jsonrpc import encode
from gateway.settings.models import CannotRun, HeaderName, Notes, check_url, read_secret
from gateway.settings.secrets import SECRETS, shown_command
from gateway.upstream.child import Command

_VERSION = click.Choice((*installed().versions, MODERN_VERSION))
_OUTPUT = click.Path(dir_okay=False, writable=True, allow_dash=True, path_type=Path)


@click.command("compare", short_help="Compare two protocol versions or two servers.")
@click.argument("urls", nargs=-1, metavar="[A_URL B_URL]")
@click.option("--upstream", metavar="URL", help="One server of either era: a gateway gives the other arm.")
@click.option("--a-command", metavar="COMMAND", help="A server on stdio as A, in place of its URL.")
@click.option("--b-command", metavar="COMMAND", help="The same for B.")
@click.option("--a-version", type=_VERSION, metavar="VERSION", help="The MCP version for A; else detected.")
@click.option("--b-version", type=_VERSION, metavar="VERSION", help="The same for B.")
@click.option("--token-env", metavar="VARIABLE", help="The variable with a bearer token for both arms.")
@click.option("--a-token-env", metavar="VARIABLE", help="The same for A alone.")
@click.option("--b-token-env", metavar="VARIABLE", help="The same for B alone.")
@click.option("--a-header-env", metavar="NAME:VARIABLE", multiple=True, help="Another header for A.")
@click.option("--b-header-env", metavar="NAME:VARIABLE", multiple=True, help="Another header for B.")
@click.option("--scenario", type=click.Path(path_type=Path), metavar="FILE", help="The steps, in TOML.")
@click.option("--mount", metavar="NAME", help="Whose steps to run; else the NAME in a URL's /NAME/mcp.")
@click.option(
    "--write-scenario", "starter", type=_OUTPUT, metavar="FILE", help="Write a step for every tool."
)
@click.option("--ignore", metavar="PATH", multiple=True, help="A JSON path to leave out, such as '$..id'.")
@click.option(
    "--repeats",
    type=click.IntRange(2, 10_000),
    default=30,
    show_default=True,
    help="Runs a step; 2 is a quick check of behaviour.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, 86_400, min_open=True),
    default=30,
    show_default=True,
    help="The limit for one run.",
)
@click.option("--json", "json_file", type=_OUTPUT, metavar="FILE", help="Write JSON; - is standard output.")
@click.option("--html", "html_file", type=_OUTPUT, metavar="FILE", help="Write a self-contained report.")
def command(starter: Path | None, token_env: str | None, **options: Any) -> None:
    """Compare two protocol versions or two servers: behaviour, and cost on the wire.

    With no URL it compares the notes handler through a gateway with the same handler reached directly.
    Exits with 0 if they behave the same, 1 if they differ, and 2 if an arm could not be run.
    """
    for arm in "ab":
        options[arm] = ArmOptions(
            version=options.pop(f"{arm}_version"),
            token_env=options.pop(f"{arm}_token_env") or token_env,
            header_env=options.pop(f"{arm}_header_env"),
            command=options.pop(f"{arm}_command"),
        )
    asked = ComparisonOptions(**options)
    if starter:
        write_scenario(asked, starter)
    else:
        sys.exit(0 if compare(asked) else 1)


_STDOUT = Path("-")


class ArmOptions(Struct, frozen=True):
    """What the command line says of one arm alone."""

    version: str | None
    token_env: str | None
    header_env: Sequence[str]
    command: str | None


class ComparisonOptions(Struct, frozen=True):
    """What to compare and where to report it. The fields are the flags of `eragate compare`."""

    urls: Sequence[str]
    upstream: str | None
    a: ArmOptions
    b: ArmOptions
    scenario: Path | None
    mount: str | None
    ignore: tuple[str, ...]
    repeats: int
    seconds: float
    json_file: Path | None
    html_file: Path | None


def compare(asked: ComparisonOptions) -> bool:
    """Run the study and write its reports. True if both arms behave the same."""
    _check(asked, asked.json_file, asked.html_file)
    findings = run(_study(asked))
    terminal.show(findings, Console(stderr=_STDOUT in (asked.json_file, asked.html_file), highlight=False))
    if asked.json_file:
        _write(asked.json_file, msgspec.json.format(encode(findings)) + b"\n")
    if asked.html_file:
        _write(asked.html_file, page.render(findings).encode())
    return findings.same


def write_scenario(asked: ComparisonOptions, file: Path) -> None:
    """Write a scenario for the tools that the arms list. No tool is called."""
    from gateway.compare.starter import starter_scenario

    if asked.scenario or asked.json_file or asked.html_file:
        raise CannotRun("--write-scenario compares nothing, so it takes no --scenario, --json or --html")
    if file != _STDOUT and file.exists():
        raise CannotRun(f"{file} exists, and --write-scenario replaces no file. Give another name")
    _check(asked, file)

    async def sketch() -> str:
        async with _open_arms(asked, None) as (a, b):
            return starter_scenario(await a.catalogue(), await b.catalogue())

    _write(file, run(sketch()).encode(), mode="xb")
    if file != _STDOUT:
        click.echo(f"Wrote {file}. Fill in its arguments, then compare with --scenario {file}", err=True)


def _check(asked: ComparisonOptions, *outputs: Path | None) -> None:
    """Refuse a mistake in the flags before any step has run."""
    for file in filter(None, outputs):
        if not file.parent.is_dir():
            raise CannotRun(f"Cannot write {file}: there is no folder {file.parent}")
    if _servers_named(asked) not in (0, 2) or (_servers_named(asked) and asked.upstream is not None):
        raise CannotRun(
            "Give two URLs, or one server with --upstream URL, or nothing for the notes handler. "
            "--a-command and --b-command each take the place of one URL"
        )
    try:
        for path in asked.ignore:
            paths.parse(path)
    except ValueError as problem:
        raise CannotRun(str(problem)) from None


def _servers_named(asked: ComparisonOptions) -> int:
    return len(asked.urls) + sum(arm.command is not None for arm in (asked.a, asked.b))


def _urls(asked: ComparisonOptions) -> Sequence[str | None]:
    """The URLs of A and B. None stands for a command, or else for the notes handler."""
    unused = iter(asked.urls)
    given = [next(unused, asked.upstream) if arm.command is None else None for arm in (asked.a, asked.b)]
    try:
        return [None if url is None else check_url(url) for url in given]
    except ValueError as problem:
        raise CannotRun(str(problem)) from None


async def _study(asked: ComparisonOptions) -> ComparisonFindings:
    file = asked.scenario or (None if _servers_named(asked) or asked.upstream is not None else NOTES_SCENARIO)
    scenario = read_scenario(file) if file else None
    scenario = scenario and scenario.for_mount(asked.mount, filter(None, _urls(asked)))
    async with _open_arms(asked, scenario) as (a, b):
        with terminal.progress_bar() as progress:
            return await study(a, b, scenario, asked.ignore, asked.repeats, progress)


@asynccontextmanager
async def _open_arms(asked: ComparisonOptions, scenario: Scenario | None) -> AsyncIterator[tuple[Arm, Arm]]:
    a_url, b_url = _urls(asked)
    async with AsyncExitStack() as stack:

        async def open_arm(label: str, url: str | None, options: ArmOptions, usual_version: str) -> Arm:
            if options.command is None:
                target = await _target(stack, url, options)
            else:
                target = _command_target(_command(label, options.command, asked), options)
            if not _servers_named(asked):
                is_legacy = url is not None and await _is_legacy(target, asked.seconds)
                target = await _in_version(
                    stack, target, options.version or usual_version, scenario, is_legacy
                )
            return await stack.enter_async_context(
                Arm(label, target, installed().older_versions(), asked.seconds)
            )

        # B opens first: if the server is down, B's own connection says so more plainly than a gateway would.
        b = await open_arm("B", b_url, asked.b, MODERN_VERSION)
        yield await open_arm("A", a_url, asked.a, max(installed().versions, default=MODERN_VERSION)), b


async def _target(stack: AsyncExitStack, url: str | None, options: ArmOptions) -> ArmTarget:
    headers = _headers(options.token_env, options.header_env)
    if url is None:
        return ArmTarget("the notes handler", await _fresh_notes(stack), options.version, headers)
    if "Authorization" not in headers and (signed_in := await stored_authorization(url, headers)):
        headers["Authorization"] = signed_in
    # A URL's query may hold a key, and reports are passed around.
    SECRETS.note_written([("", url)])
    return ArmTarget(SECRETS.scrub(urlsplit(url)._replace(query="").geturl()), url, options.version, headers)


def _command(label: str, line: str, asked: ComparisonOptions) -> Command:
    """The line split as a shell would. The child inherits neither arm's secrets."""
    words = shlex.shlex(line, posix=True)
    words.whitespace_split, words.commenters = True, ""
    if sys.platform == "win32":
        words.escape = ""  # There a backslash separates folders.
    try:
        if not (argv := tuple(words)):
            raise ValueError("It is empty")
    except ValueError as problem:
        raise CannotRun(f"--{label.lower()}-command: {problem}") from None
    arms = asked.a, asked.b
    for arm in arms:
        for variable in (arm.token_env, *(entry.partition(":")[2].strip() for entry in arm.header_env)):
            SECRETS.note_variable(variable or "")
    SECRETS.note_arguments(argv)
    return Command(argv)


def _command_target(command: Command, options: ArmOptions) -> ArmTarget:
    # An argument may hold a key, and reports are passed around.
    description = f"{shown_command(command.argv)}, on stdio"
    return ArmTarget(description, version=options.version, command=command)


async def _is_legacy(server: ArmTarget, seconds: float) -> bool:
    """False for a server that cannot be reached, so that the arm's own connection says what is wrong."""
    with suppress(CannotRun):
        async with Arm("", replace(server, version=None), installed().older_versions(), seconds) as probe:
            return probe.version != MODERN_VERSION
    return False


async def _in_version(
    stack: AsyncExitStack, server: ArmTarget, version: str, scenario: Scenario | None, is_legacy: bool
) -> ArmTarget:
    """One server as a client of `version` reaches it: directly, or through a gateway."""
    if (version != MODERN_VERSION) == is_legacy:
        return ArmTarget(f"{server.description}, direct", server.url, version, server.headers)
    forwarded = tuple(name for name in server.headers if name != "Authorization")
    roots = scenario.root_arguments if scenario else {}
    url = await stack.enter_async_context(gateway_to(server.url, roots, forwarded, is_legacy))
    way = "lifted by eragate" if is_legacy else "through eragate"
    return ArmTarget(f"{server.description}, {way}", url, version, server.headers)


async def _fresh_notes(stack: AsyncExitStack) -> str:
    handler = open_notes(Notes())
    stack.push_async_callback(handler.close)
    return await stack.enter_async_context(modern_server(handler))


def _headers(token_variable: str | None, named: Sequence[str]) -> dict[str, str]:
    token = read_secret(token_variable)
    headers = {"Authorization": f"Bearer {token.removeprefix('Bearer ')}"} if token else {}
    for entry in named:
        name, _, variable = (part.strip() for part in entry.partition(":"))
        try:
            TypeAdapter(HeaderName).validate_python(name if variable else "")
        except ValidationError:
            raise CannotRun("A header is given as NAME:VARIABLE, such as X-Api-Key:MY_KEY") from None
        headers[name.title()] = read_secret(variable) or ""
    return headers


def _write(file: Path, content: bytes, mode: str = "wb") -> None:
    try:
        with click.open_file(file, mode) as output:
            output.write(content)
    except OSError as problem:
        raise CannotRun(f"Cannot write {file}: {problem.strerror}") from None
