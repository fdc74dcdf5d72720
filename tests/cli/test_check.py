import asyncio
import re
import socket
import sys

import pytest

from gateway.settings.models import UpstreamSettings
from tests.adapters.legacy.lift.rig import OldServer
from tests.adapters.legacy.relay_peer import LegacyServer
from tests.support.peers import ROOT, sdk1_python
from tests.support.processes import ERAGATE, run, server_process
from tests.support.scripted import ScriptedServer, tool

SECRET = "s3cret-token"


@pytest.fixture
def check(tmp_path):
    async def check(*args, settings=None):
        if settings is not None:
            (tmp_path / "eragate.toml").write_text(settings)
            args = ("--config", "eragate.toml", *args)
        status, output, errors = await run(
            ERAGATE, "check", "--verbose", *args, env={"TOKEN": SECRET}, cwd=tmp_path
        )
        assert "Traceback" not in errors and SECRET not in output + errors
        return status, output + errors

    return check


def upstream(name, url, more=""):
    return f'[upstreams.{name}]\nurl = "{url}"\n{more}\n'


def lines_of(name, output):
    return [
        line.strip() for line in re.search(rf"^    {name}\n((?: {{6}}.*\n)*)", output, re.M)[1].splitlines()
    ]


async def test_with_no_upstream_it_checks_the_notes_handler_and_makes_no_file(check, tmp_path):
    settings = 'store = "sessions.db"\n[notes]\ndb = "notes.db"\ntokens_env = { alice = "TOKEN" }'
    status, output = await check(settings=settings)
    assert status == 0, output
    assert "workspaceUri is filled from roots" in lines_of("notes_delete", output)
    assert re.search(r"URL elicitation +no +no +no +yes\n", output)
    assert [file.name for file in tmp_path.iterdir()] == ["eragate.toml"]


async def test_it_lists_by_tool_what_each_version_loses_on_every_page_and_calls_nothing(check):
    rich = tool("rich", any=True) | {"title": "Rich", "icons": [], "outputSchema": {"type": "array"}}

    def pages(exchange):
        if "cursor" in exchange.params:
            return exchange.result(tools=[rich])
        return exchange.result(tools=[tool("plain")], nextCursor="2")

    async with ScriptedServer(answers={"tools/list": pages}) as server:
        status, output = await check("--upstream", server.url)
    assert status == 0, output
    assert "era: modern" in output and "server: scripted 1" in output
    assert lines_of("plain", output) == ["unchanged in every version"]
    boolean = "true and false in inputSchema become objects (any)"
    wrapped = 'outputSchema and results are wrapped in {"result": ...}'
    assert lines_of("rich", output) == [
        f"2025-11-25  {boolean}; {wrapped}",
        f"2025-06-18  loses icons; {boolean}; {wrapped}",
        f"2025-03-26  loses icons, outputSchema; title moves to annotations.title; {boolean}",
        f"2024-11-05  loses title, icons, outputSchema; {boolean}",
    ]
    assert {exchange.method for exchange in server.exchanges} == {"server/discover", "tools/list"}
    server.validate()


async def test_a_hidden_tool_and_settings_that_match_no_tool_are_problems(check):
    tools = [tool("hidden", size={"type": "number", "x-mcp-header": "Size"})]
    rules = (
        '[[roots.arguments]]\ntools = ["*"]\nargument = "dir"\n[shadow]\nupstream = "new"\ntools = ["typo"]'
    )
    async with ScriptedServer(tools) as new, OldServer() as old:
        status, output = await check(settings=upstream("new", new.url) + upstream("old", old.url) + rules)
    assert status == 1
    assert "legacy clients are not shown this tool: x-mcp-header 'Size'" in output
    assert "roots.arguments: no tool that matches * has a string argument dir" in output
    assert "shadow.tools: the server lists no tool typo" in output
    assert "3 problems found" in output


async def test_an_official_legacy_server_is_recognised_even_against_its_setting(check):
    async with server_process(sdk1_python(), ROOT / "tests/interop/migration_peers/old_server.py") as old:
        status, output = await check("--upstream", old.url)
        assert status == 0 and "era: legacy" in output
        status, output = await check(settings=upstream("main", old.url, 'era = "modern"'))
    assert status == 1 and 'upstreams.main.era is "modern", but the server is legacy' in output


async def test_two_modern_servers_are_a_problem_unless_one_also_takes_sessions_and_is_set_as_legacy(check):
    refusal = {"initialize": lambda exchange: exchange.error(-32022, "Unsupported version", status=400)}
    async with ScriptedServer(answers=refusal) as server:
        pinned = upstream("a", server.url) + upstream("b", server.url, 'era = "legacy"')
        status, output = await check(settings=pinned)
        assert status == 1 and "takes no legacy session: Unsupported version" in output
        server.answers["initialize"] = {"protocolVersion": "2025-06-18"}
        status, output = await check(settings=pinned)
        assert status == 0 and "era: legacy, up to 2025-06-18" in output
        status, output = await check(settings=upstream("a", server.url) + upstream("b", server.url))
    assert status == 1 and "Both upstreams are modern" in output


async def test_a_wrong_path_is_not_taken_for_a_legacy_server_and_a_real_one_is_left_no_session(check):
    async with LegacyServer() as old:
        status, output = await check("--upstream", old.url.removesuffix("/mcp"))
        assert (status, "HTTP 404" in output, "era: legacy" in output) == (1, True, False)
        assert (await check("--upstream", old.url))[0] == 0
    assert [each.kind for each in old.received] == ["server/discover", "initialize", "DELETE"]


async def test_the_table_names_an_upstream_by_its_mount_and_offers_lifting(check):
    async with OldServer() as old, ScriptedServer() as new:
        urls = {"crm.upstreams.old": old.url, "crm.upstreams.new": new.url, "git": old.url}
        _, output = await check(settings="".join(f'[servers.{key}]\nurl = "{urls[key]}"\n' for key in urls))
    assert re.findall(r"^  (\S+) +/\w+/mcp ", output, re.M) == ["crm.old", "crm.new", "git"]
    assert re.search(r"/git/mcp +legacy .*--lift", output)


async def test_with_lift_it_says_of_each_era_of_client_how_it_is_served(check):
    async with LegacyServer() as old:
        checking = asyncio.create_task(check("--lift", "--upstream", old.url))
        (await old.next("GET")).reply(405)
        (await old.next("tools/list")).reply(result={"tools": []})
        status, output = await checking
    assert status == 0, output
    assert "  Legacy clients are relayed to it, with their messages unchanged.\n" in output
    assert "  2026-07-28 clients are lifted: the gateway translates for them. They lose:\n" in output


async def test_a_rule_on_a_principal_that_nobody_verifies_is_a_problem(check):
    async with ScriptedServer() as server:
        rule = '[[rules]]\nprincipal = "alice"\nupstream = "new"'
        status, output = await check(settings=upstream("new", server.url) + rule)
    assert status == 1 and "principal never matches" in output


async def test_a_server_that_is_a_command_is_checked_too(check):
    status, output = await check("--", ERAGATE, "notes", "--stdio")
    assert status == 0, output
    assert "identity: shared" in output and "    notes_delete\n" in output


async def test_a_command_is_shown_with_its_script_and_without_its_secret(check, tmp_path):
    (tmp_path / "shop.py").write_text("")
    _, output = await check("--", sys.executable, "shop.py", "--key", SECRET)
    assert f": {sys.executable} shop.py ...\n" in output


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        (f"python3.12 -m shop {SECRET}", "python3.12 -m shop ..."),
        (f"npx.cmd -y @acme/files@1.2 --key={SECRET} data", "npx.cmd -y @acme/files@1.2 ... data"),
        (f"uv --directory data run shop -m {SECRET}", "uv ... data ..."),
        (f"uvx git+https://me:{SECRET}@localhost/shop", "uvx ..."),
        (f"python -c {SECRET}", "python ..."),
        (f"./shop {SECRET}", "./shop ..."),
        ("./shop", "./shop"),
    ],
)
def test_only_paths_and_what_a_launcher_runs_are_shown_of_a_command(tmp_path, command, shown):
    (tmp_path / "data").mkdir()
    assert UpstreamSettings(command=command.split(), cwd=tmp_path).location == shown


TOKENS = '[auth]\nmode = "tokens"\ntokens_env = { alice = "TOKEN" }'


@pytest.mark.parametrize(
    ("more", "words", "sent"),
    [
        ("", "caller; the server gets each caller's own token", {"Authorization"}),
        ('token_env = "TOKEN"', "shared; the server gets the gateway's own credential", {"Authorization"}),
        (TOKENS, "header; the server gets no credential, and the principal in", {"X-Eragate-Principal"}),
        ('identity = "shared"\n' + TOKENS, "shared; the server gets no credential", set()),
    ],
)
async def test_it_says_which_identity_holds(check, more, words, sent):
    async with ScriptedServer() as server:
        settings = upstream("main", server.url, more)
        status, output = await check("--token-env", "TOKEN", "--principal", "alice", settings=settings)
    assert status == 0 and f"identity: {words}" in output
    assert {h for h in ("Authorization", "X-Eragate-Principal") if h in server.exchanges[0].headers} == sent


@pytest.mark.parametrize(
    ("method", "answer", "words"),
    [
        ("server/discover", lambda exchange: exchange.http(401), "--token-env"),
        ("server/discover", lambda exchange: exchange.http(401), "token_env or login = true"),
        (
            "server/discover",
            lambda exchange: exchange.http(502, "<h1>", content_type="text/html"),
            "HTTP 502",
        ),
        ("server/discover", {"supportedVersions": ["2027-01-01"]}, "it offers 2027-01-01"),
        (
            "tools/list",
            lambda exchange: exchange.error(-32603, "Broken"),
            "refused tools/list (-32603): Broken",
        ),
        ("tools/list", {"tools": [7]}, "malformed tools/list result"),
        (
            "tools/list",
            lambda it: it.result(tools=[], nextCursor=f"after-{it.id}"),
            "more pages than limits.list_pages",
        ),
    ],
)
async def test_a_faulty_server_is_a_problem_that_names_the_cause(check, method, answer, words):
    no_session = {"initialize": lambda exchange: exchange.http(400)}
    async with ScriptedServer(answers={method: answer, **no_session}) as server:
        status, output = await check("--upstream", server.url)
    assert status == 1 and words in output


async def test_a_server_that_is_down_is_a_problem_and_its_query_is_not_shown(check):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        status, output = await check(
            "--upstream", f"http://127.0.0.1:{unused.getsockname()[1]}/?key={SECRET}"
        )
    assert status == 1 and "Cannot reach the server" in output


async def test_a_servers_text_stays_text(check):
    async with ScriptedServer([tool("a\x1b]0;title\x07\nNo problems\u202e[bold]")]) as server:
        _, output = await check("--upstream", server.url)
    assert r"    a\x1b]0;title\x07\nNo problems\u202e[bold]" in output.splitlines()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("[limits]\ninput_second = 5", "did you mean input_seconds?"),
        ('[roots]\nallow = ["notes"]', "roots.allow"),
        ('[auth]\nmode = "tokens"\ntokens_env = { alice = "UNSET_TOKEN" }', "UNSET_TOKEN"),
        ('[http]\ntls_cert_file = "absent.pem"', "http.tls_cert_file"),
        ("workers = 2", "store"),
        ('listen = "0.0.0.0:8080"\nupstreams.main.command = ["true"]', "allow_anyone"),
    ],
)
async def test_a_mistake_in_the_settings_names_its_key_and_gives_status_two(check, settings, words):
    status, output = await check(settings=settings)
    assert status == 2 and words in output


async def test_check_says_that_it_tried_neither_the_store_nor_the_issuer(check, tmp_path):
    auth = '[auth]\nmode = "jwt"\nissuer = "http://127.0.0.1:9"\naudience = "gateway"\n'
    status, output = await check(settings=f'store = "sessions.db"\n{auth}')
    assert status == 0
    assert "The store is not opened" in output and "The issuer is not contacted" in output
    assert not (tmp_path / "sessions.db").exists()


async def test_during_a_migration_it_says_where_each_tool_runs_and_why(check):
    async with (
        server_process(sdk1_python(), ROOT / "tests/interop/migration_peers/old_server.py") as old,
        ScriptedServer([tool("search"), tool("save"), tool("tag")]) as new,
    ):
        rule = '[[rules]]\ntool = "search"\nupstream = "new"\n'
        sides = upstream("old", old.url) + upstream("new", new.url, "weight = 0")
        status, output = await check(settings=sides + rule)
    rows = [" ".join(line.split()) for line in output.partition("Tools on /mcp")[2].splitlines()]
    assert status == 0
    assert {
        "delete legacy legacy only the legacy server lists it",
        "save legacy and modern legacy the modern server has weight 0",
        "search legacy and modern modern a rule",
        "tag modern hidden only the modern server lists it, and that has weight 0",
    } <= set(rows)


async def test_servers_are_checked_side_by_side_and_only_the_table_and_the_problems_are_printed(tmp_path):
    hidden = tool("hidden", size={"type": "number", "x-mcp-header": "Size"})
    async with ScriptedServer([tool("sound")]) as first, ScriptedServer([tool("sound"), hidden]) as second:
        discovery = first.answers["server/discover"]
        first.answers["server/discover"] = second.answers["server/discover"] = None
        (file := tmp_path / "eragate.toml").write_text(
            f'[servers.a]\nurl = "{first.url}"\n[servers.b]\nurl = "{second.url}"'
        )
        checking = asyncio.create_task(run(ERAGATE, "check", "--config", file))
        probes = [await server.next("server/discover") for server in (first, second)]
        first.answers["server/discover"] = second.answers["server/discover"] = discovery
        for probe in probes:
            probe.result(discovery)
        status, output, errors = await checking
    starts = ["Servers", "server ", "a ", "b ", "Upstream b", "tools: 2", "hidden", "Problem", "1 problem"]
    lines = [line.strip() for line in output.splitlines() if line]
    assert (status, errors) == (1, "")
    assert all(line.startswith(start) for line, start in zip(lines, starts, strict=True)), output


async def test_the_era_flag_skips_the_probe_and_needs_a_server_on_the_command_line(check):
    async with LegacyServer() as old:
        assert (await check("--era", "legacy", "--upstream", old.url))[0] == 0
    assert not old.count("server/discover")
    status, output = await check("--era", "legacy")
    assert status == 2 and "--era goes with --upstream" in output
