"""`eragate compare`: the same scenario on two arms."""

import json
import logging
import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal
from urllib.parse import urlsplit

import click
import msgspec
from msgspec import Struct
from msgspec.structs import replace
from pydantic import TypeAdapter, ValidationError
from rich.console import Console

from gateway.app.adapter import installed
from gateway.app.event_loop import run
from gateway.app.loopback_servers import BundledServer, gateway_to
from gateway.compare import page, paths, terminal
from gateway.compare.arm import Arm
from gateway.compare.findings import ComparisonFindings, Gate, counted
from gateway.compare.saved import SavedArm
from gateway.compare.scenario import NOTES_SCENARIO, Scenario, read_scenario
from gateway.compare.study import Side, save, study
from gateway.compare.wire import ArmTarget
from gateway.login.sign_in import stored_authorization
from gateway.protocol.envelope import MODERN_VERSION
from gateway.protocol.jsonrpc import encode
from gateway.settings.models import CannotRun, HeaderName, check_url, read_secret
from gateway.settings.secrets import REDACTED, SECRETS, shown_command
from gateway.upstream.child import Command

_VERSION = click.Choice((*installed().versions, MODERN_VERSION))
_OUTPUT = click.Path(dir_okay=False, writable=True, allow_dash=True, path_type=Path)


@click.command("compare", short_help="Compare two protocol versions or two servers.")
@click.argument("urls", nargs=-1, metavar="[A B]")
@click.option("--upstream", metavar="URL", help="One server, for a legacy and for a modern client.")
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
    help="Runs a step; 2 is a quick check of behaviour. --rtt halves the default.  [default: 30]",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, 86_400, min_open=True),
    default=30,
    show_default=True,
    help="The limit for one run.",
)
@click.option("--rtt", type=click.FloatRange(0, 1000), default=0, metavar="MS", help="Delay each round trip.")
@click.option("--trials", is_flag=True, help="Also try restarts, a dropped connection and replicas.")
@click.option("--a-replica", metavar="URL", help="A second copy of A, for --trials.")
@click.option("--b-replica", metavar="URL", help="The same for B.")
@click.option(
    "--fail-on",
    type=click.Choice(["any", "breaking"]),
    default="any",
    show_default=True,
    help="Which differences give status 1.",
)
@click.option(
    "--max-slower", type=click.FloatRange(0, 1e9), metavar="PERCENT", help="Fail if B is measurably slower."
)
@click.option(
    "--save", "saved", type=_OUTPUT, metavar="FILE", help="Keep one server's behaviour, as an arm for later."
)
@click.option("--junit", "junit_file", type=_OUTPUT, metavar="FILE", help="Write a test case for each step.")
@click.option("--json", "json_file", type=_OUTPUT, metavar="FILE", help="Write JSON; - is standard output.")
@click.option("--html", "html_file", type=_OUTPUT, metavar="FILE", help="Write a self-contained report.")
def command(starter: Path | None, saved: Path | None, token_env: str | None, **options: Any) -> None:
    """Compare two protocol versions or two servers: behaviour, and cost on the wire.

    A and B are URLs, or files from --save. With neither, it compares the versions on the notes server.
    Exits with 0 if B passes, 1 if it differs or is too slow, and 2 if an arm could not be run.
    """
    for arm in "ab":
        options[arm] = ArmOptions(
            label=arm.upper(),
            version=options.pop(f"{arm}_version"),
            token_env=options.pop(f"{arm}_token_env") or token_env,
            header_env=options.pop(f"{arm}_header_env"),
            command=options.pop(f"{arm}_command"),
            replica=options.pop(f"{arm}_replica"),
        )
    asked = ComparisonOptions(**options)
    _check(asked, starter, saved)
    if starter:
        write_scenario(asked, starter)
    elif saved:
        save_behaviour(asked, saved)
    else:
        sys.exit(0 if compare(asked) else 1)


_STDOUT = Path("-")


class ArmOptions(Struct, frozen=True):
    """What the command line says of one arm alone."""

    label: str
    version: str | None
    token_env: str | None
    header_env: Sequence[str]
    command: str | None
    replica: str | None


class ComparisonOptions(Struct, frozen=True):
    """What to compare and where to report it. The fields are the flags of `eragate compare`."""

    urls: Sequence[str]
    upstream: str | None
    a: ArmOptions
    b: ArmOptions
    scenario: Path | None
    mount: str | None
    ignore: tuple[str, ...]
    repeats: int | None
    seconds: float
    rtt: float
    trials: bool
    fail_on: Literal["any", "breaking"]
    max_slower: float | None
    json_file: Path | None
    html_file: Path | None
    junit_file: Path | None

    @property
    def reports(self) -> list[Path]:
        return list(filter(None, (self.json_file, self.html_file, self.junit_file)))

    @property
    def servers(self) -> list[tuple[ArmOptions, str]]:
        """The arms for which the command line names a server, with its URL or file, if it is no command."""
        unused = iter(self.urls)
        places = [(arm, "" if arm.command is not None else next(unused, None)) for arm in (self.a, self.b)]
        return [(arm, place) for arm, place in places if place is not None]


def compare(asked: ComparisonOptions) -> bool:
    """Run the study and write its reports. True if B passes."""
    scenario, gate = _scenario(asked), Gate(asked.fail_on, asked.max_slower)
    repeats = asked.repeats or (15 if asked.rtt else 30)

    async def measure() -> ComparisonFindings:
        async with AsyncExitStack() as stack:
            a, b, *others = await _open_arms(stack, asked, scenario)
            tried = [arm for arm in (a, b, *others) if asked.trials and isinstance(arm, Arm)]
            with terminal.progress_bar() as progress:
                return await study(a, b, scenario, asked.ignore, repeats, progress, gate, tried)

    findings = run(measure())
    if asked.json_file:
        _write(asked.json_file, msgspec.json.format(encode(findings)) + b"\n")
    if asked.html_file:
        _write(asked.html_file, page.render(findings).encode())
    if asked.junit_file:
        _write(asked.junit_file, page.junit(findings))
    # Last, since a reader such as `head` may close the pipe.
    terminal.show(findings, Console(stderr=_STDOUT in asked.reports, highlight=False))
    return findings.passed


def save_behaviour(asked: ComparisonOptions, file: Path) -> None:
    scenario = _scenario(asked)

    async def observe() -> bytes:
        async with AsyncExitStack() as stack:
            [arm] = await _open_arms(stack, asked, scenario)
            assert isinstance(arm, Arm)
            with terminal.progress_bar() as progress:
                return await save(arm, scenario, progress)

    _write(file, content := run(observe()))
    left_out = content.count(f'"{REDACTED}"'.encode())
    caveat = f" It leaves out {counted(left_out, 'value')} that may hold a credential." * bool(left_out)
    click.echo(f"Saved {counted(len(json.loads(content)['steps']), 'step')} in {file}.{caveat}", err=True)


def write_scenario(asked: ComparisonOptions, file: Path) -> None:
    """Write a scenario for the tools that the arms list. No tool is called."""
    from gateway.compare.starter import starter_scenario

    async def sketch() -> str:
        async with AsyncExitStack() as stack:
            a, b = await _open_arms(stack, asked, None)
            return starter_scenario(await a.catalogue(), await b.catalogue())

    _write(file, run(sketch()).encode(), mode="xb")
    if file != _STDOUT:
        click.echo(f"Wrote {file}. Fill in its arguments, then compare with --scenario {file}", err=True)


def _check(asked: ComparisonOptions, starter: Path | None, saved: Path | None) -> None:
    """Refuse a mistake in the flags before any step has run."""
    for file in filter(None, (*asked.reports, starter, saved)):
        if not file.parent.is_dir():
            raise CannotRun(f"Cannot write {file}: there is no folder {file.parent}")
    named = len(asked.urls) + sum(arm.command is not None for arm in (asked.a, asked.b))
    files = [Path(place) for place in asked.urls if _is_file(place)]
    measures = asked.trials or asked.rtt or asked.max_slower is not None
    if (starter or saved) and (asked.reports or measures or (starter and (saved or asked.scenario))):
        flag = "--write-scenario" if starter else "--save"
        raise CannotRun(f"{flag} compares nothing, so it takes no flag for a report or a measurement")
    if starter and starter != _STDOUT and starter.exists():
        raise CannotRun(f"{starter} exists, and --write-scenario replaces no file. Give another name")
    if saved and (named != 1 or files or asked.upstream is not None):
        raise CannotRun("--save takes one server: a URL, or --a-command")
    if not saved and (named not in (0, 2) or (named and asked.upstream is not None)):
        raise CannotRun(
            "Give two URLs, or one server with --upstream URL, or nothing for the notes handler. "
            "--a-command and --b-command each take the place of one URL, and so does a file from --save"
        )
    if files and measures:
        raise CannotRun(
            "A saved file has no times and no server, so it takes no --max-slower, --rtt or --trials"
        )
    inputs = {it.resolve() for it in filter(None, (*files, asked.scenario))}
    for file in filter(None, (*asked.reports, saved)):
        if file.resolve() in inputs:
            raise CannotRun(f"{file} is read by this command, and would be replaced. Give another name")
    for arm in (asked.a, asked.b):
        if arm.replica and not (asked.trials and arm.command is None and (named or asked.upstream)):
            raise CannotRun(f"--{arm.label.lower()}-replica goes with --trials, and an arm at a URL")
    try:
        for path in asked.ignore:
            paths.parse(path)
        for url in (*asked.urls, asked.upstream, asked.a.replica, asked.b.replica):
            if url is not None and not (url in asked.urls and _is_file(url)):
                check_url(url)
    except ValueError as problem:
        raise CannotRun(str(problem)) from None


def _is_file(place: str) -> bool:
    """`localhost:9000/mcp` is a slip in a URL, not a file that is missing."""
    return os.path.exists(place) or ":" not in place


def _scenario(asked: ComparisonOptions) -> Scenario | None:
    file = asked.scenario or (None if asked.servers or asked.upstream is not None else NOTES_SCENARIO)
    urls = [url.strip() for url in (*asked.urls, asked.upstream) if url and not _is_file(url)]
    return read_scenario(file).for_mount(asked.mount, urls) if file else None


async def _open_arms(
    stack: AsyncExitStack, asked: ComparisonOptions, scenario: Scenario | None
) -> list[Side]:
    """A and B, or the one server to save. The bundled study's trials have a third: A with a store."""
    older, roots = installed().older_versions(), scenario.root_arguments if scenario else {}

    async def opened(options: ArmOptions, target: ArmTarget) -> Arm:
        if target.replica:  # A replica that is down would pass for a trial's result.
            async with Arm(
                f"{options.label}'s replica", replace(target, url=target.replica), older, asked.seconds
            ):
                pass
        target = replace(target, rtt_seconds=asked.rtt / 1000)
        return await stack.enter_async_context(Arm(options.label, target, older, asked.seconds))

    async def named(options: ArmOptions, place: str) -> Side:
        if options.command is not None:
            return await opened(options, _command_target(_command(options, asked), options))
        if _is_file(place):
            return SavedArm(Path(place), scenario, older)
        return await opened(options, await _url_target(place, options))

    if asked.servers:
        return [await named(options, place) for options, place in reversed(asked.servers)][::-1]
    # The gateways in this process would warn of such things as questions answered too fast for a person.
    logging.getLogger("eragate").setLevel(logging.ERROR)
    spoken = MODERN_VERSION
    if asked.upstream is not None:
        server = await _url_target(asked.upstream, replace(asked.b, version=None))
        async with Arm("B", server, older, asked.seconds) as probe:
            spoken = probe.version
    newest_legacy = min(spoken, max(installed().versions, default=MODERN_VERSION))
    arms = [
        replace(asked.a, version=asked.a.version or newest_legacy),
        replace(asked.b, version=asked.b.version or MODERN_VERSION),
    ]
    if asked.upstream is not None:
        targets = [await _url_target(asked.upstream, options) for options in arms]
        targets = await _one_way(stack, targets, roots, spoken != MODERN_VERSION, asked.seconds)
    else:
        arms += arms[:1] * (asked.trials and arms[0].version != MODERN_VERSION)
        targets = [
            await _bundled(stack, it, roots, asked.trials, number == 2) for number, it in enumerate(arms)
        ]
    return [await opened(options, target) for options, target in zip(arms, targets, strict=True)]


async def _url_target(url: str, options: ArmOptions) -> ArmTarget:
    url, headers = url.strip(), _headers(options.token_env, options.header_env)
    if "Authorization" not in headers and (signed_in := await stored_authorization(url, headers)):
        headers["Authorization"] = signed_in
    # A URL's query may hold a key, and reports are passed around.
    SECRETS.note_written([("", url), *headers.items()])
    description = SECRETS.scrub(urlsplit(url)._replace(query="").geturl())
    replica = (options.replica or "").strip()
    return ArmTarget(description, url, options.version, headers, way="directly, over HTTP", replica=replica)


def _command(options: ArmOptions, asked: ComparisonOptions) -> Command:
    """The line split as a shell would. The child inherits neither arm's secrets."""
    words = shlex.shlex(options.command or "", posix=True)
    words.whitespace_split, words.commenters = True, ""
    if sys.platform == "win32":
        words.escape = ""  # There a backslash separates folders.
    try:
        if not (argv := tuple(words)):
            raise ValueError("It is empty")
    except ValueError as problem:
        raise CannotRun(f"--{options.label.lower()}-command: {problem}") from None
    arms = asked.a, asked.b
    for arm in arms:
        for variable in (arm.token_env, *(entry.partition(":")[2].strip() for entry in arm.header_env)):
            SECRETS.note_variable(variable or "")
    SECRETS.note_arguments(argv)
    return Command(argv)


def _command_target(command: Command, options: ArmOptions) -> ArmTarget:
    # An argument may hold a key, and reports are passed around.
    description = f"{shown_command(command.argv)}, on stdio"
    return ArmTarget(description, version=options.version, command=command, way="directly, on stdio")


async def _one_way(
    stack: AsyncExitStack,
    targets: list[ArmTarget],
    root_arguments: dict[str, str],
    is_legacy: bool,
    seconds: float,
) -> list[ArmTarget]:
    """One server's arms: both direct if it speaks both versions, or else both through a gateway."""
    with suppress(CannotRun):
        for target in targets:
            async with Arm("", target, installed().older_versions(), seconds):
                pass
        return [replace(it, description=f"{it.description}, direct") for it in targets]

    async def through_gateway(target: ArmTarget) -> ArmTarget:
        forwarded = tuple(name for name in target.headers if name != "Authorization")
        url, replica = [
            it and await stack.enter_async_context(gateway_to(it, root_arguments, forwarded, is_legacy))
            for it in (target.url, target.replica)
        ]
        how = "lifted by" if is_legacy and target.version == MODERN_VERSION else "through"
        way = "through eragate, since the server does not speak both versions"
        return replace(
            target, description=f"{target.description}, {how} eragate", url=url, replica=replica, way=way
        )

    return [await through_gateway(target) for target in targets]


async def _bundled(
    stack: AsyncExitStack,
    options: ArmOptions,
    root_arguments: dict[str, str],
    has_replica: bool,
    has_store: bool,
) -> ArmTarget:
    folder = Path(stack.enter_context(TemporaryDirectory()))
    start = partial(BundledServer, folder, root_arguments, has_store)
    server = await stack.enter_async_context(start())
    sessions = "" if options.version == MODERN_VERSION else ", with its sessions in memory"
    return ArmTarget(
        f"the notes server{sessions}",
        server.url,
        options.version,
        _headers(options.token_env, options.header_env),
        way="directly, over HTTP",
        replica=(await stack.enter_async_context(start())).url if has_replica else "",
        restart=server.restart,
    )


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
