"""Each ordinary failure, provoked at a real gateway process, is found in its log with its cause."""

import json
import re
import socket
from contextlib import asynccontextmanager

import aiohttp

from gateway.protocol.envelope import CLIENT_CAPABILITIES, PROTOCOL_VERSION
from tests.gateway.front.harness import ENVELOPE, ModernClient
from tests.support.peers import ROOT
from tests.support.processes import eragate
from tests.support.scripted import ScriptedServer, form, text, tool
from tests.support.wire import Client, connect

PRIVATE = "a private argument"


@asynccontextmanager
async def served(*flags, env=None):
    async with (
        ScriptedServer([tool("greet")]) as server,
        eragate("serve", "--upstream", server.url, "--admin", "127.0.0.1:0", *flags, env=env) as gateway,
    ):
        yield server, gateway


async def admin(gateway, path):
    async with aiohttp.ClientSession() as http, http.get(gateway.admin_url + path) as response:
        return await response.text()


def cells(page, label):
    """The text of each cell in one column of the status page."""
    return [re.sub("<.*?>", "", cell) for cell in re.findall(f'data-label="{label}">(.*?)(?= *<td|\n)', page)]


async def sections(gateway):
    """The sections of the manual that the status gives for its failures, all of which must exist."""
    failures = json.loads(await admin(gateway, "/status"))["failures"]
    headings = re.findall("^## (.*)", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    given = [failure["page"].partition("#")[2] for failure in reversed(failures)]
    assert set(given) <= {it.lower().replace("'", "").replace(" ", "-") for it in headings}
    return given


async def test_a_failed_call_is_one_line_with_its_cause_and_none_of_the_servers_words():
    declared = {"roots": {"listChanged": True}, "sampling": {}}
    async with served() as (server, gateway), connect(gateway.url, capabilities=declared) as client:
        await gateway.matched(r"initialize ok .* capabilities=roots.listChanged,sampling\n")

        async def fail(name, answer, line):
            reply = client.call(name, {"note": PRIVATE})
            answer(await server.next("tools/call"))
            await reply.rest()
            await gateway.matched(f"tools/call {line}")

        lacks = "a capability that this client lacks"
        await fail(
            "greet",
            lambda call: call.input_required({"who": form(PRIVATE)}),
            f'unanswered tool=greet .* cause="The server needs input through elicitation, {lacks}"',
        )
        await fail(
            "greet",
            lambda call: call.error(-32021, PRIVATE, {"requiredCapabilities": {"elicitation": {}}}, 400),
            f'refused .* cause="The server needs elicitation, {lacks} .error -32021."',
        )
        await fail(
            "gret",
            lambda call: call.error(-32602, f"Unknown tool: gret, with {PRIVATE}"),
            'refused tool=gret .* cause="The server has no tool of this name .error -32602."',
        )
        await fail(
            "greet",
            lambda call: call.result(text(PRIVATE), isError=True),
            'tool_error .* cause="The tool reported an error"',
        )

        reply = client.call("greet")
        (await server.next("tools/call")).input_required({"where": {"method": "roots/list"}})
        await client.refuse(await reply.next("roots/list"), message=PRIVATE)
        await gateway.logged('cause="The client gave no usable answer to roots/list"')

        reply = client.call("greet")
        (await server.next("tools/call")).http(401, headers={"WWW-Authenticate": "Bearer"})
        assert (await reply).status == 401
        await gateway.matched("tools/call denied .* cause=.The server wants .* the caller sent no token")

        await server.stop()
        await client.call("greet").rest()
        await gateway.matched(
            'warning tools/call failed .* cause="Cannot reach the server at .*: Connection refused'
        )

        assert await sections(gateway) == [
            *["the-client-lacks-a-capability"] * 2,
            "the-server-has-no-such-tool",
            "any-other-failure",
            "a-question-is-not-answered",
            "a-token-is-refused",
            "the-server-cannot-be-reached",
        ]
        page = await admin(gateway, "/")
        assert "The server has no tool of this name" in page and "serve with --ask" in page
    assert PRIVATE not in gateway.log
    assert "Refused" not in gateway.log


async def test_a_refused_request_is_one_line_with_its_cause_and_repeats_are_counted(tmp_path):
    (config := tmp_path / "eragate.toml").write_text('[auth]\nmode = "tokens"\ntokens_env = { ann = "ANN" }')
    token = {"Authorization": "Bearer anns-token-of-good-length"}
    flags, env = ("--config", config, "--listen-ws", "127.0.0.1:0"), {"ANN": "anns-token-of-good-length"}
    async with served(*flags, env=env) as (_, gateway), connect(gateway.url, headers=token) as client:

        async def refused(reply, status, line):
            assert (await reply).status == status
            await gateway.matched(rf"Refused \w+ /\S* from 127.0.0.1 \(.*\) with {status}: {line}")

        for _ in range(3):
            await refused(client.request("ping", headers={"Host": "mcp.test"}), 403, "Host 'mcp.test' is not")
        await refused(client.request("ping", headers={"Origin": "https://app.test"}), 403, "Origin 'https")
        wrong = {"Authorization": "Bearer a-wrong-token"}
        await refused(client.request("ping", headers=wrong), 401, "The token is not known")
        old = {"MCP-Protocol-Version": "2023-01-01"}
        await refused(client.request("ping", headers=old), 400, "MCP-Protocol-Version is '2023-01-01'")
        await refused(client.request("ping", headers={"Mcp-Session-Id": "x" * 32}), 404, "The session is unk")
        client.session_id = None
        future = client.request(
            "tools/list",
            {"_meta": ENVELOPE | {PROTOCOL_VERSION: "2027-01-01"}},
            headers={"MCP-Protocol-Version": "2027-01-01"},
        )
        await refused(future, 400, "Unsupported protocol version")
        await refused(client.get(), 405, "A stream needs a session")
        client.url = gateway.url.replace("/mcp", "/sse")
        await refused(client.request("ping"), 405, "This path takes GET")
        client.url = gateway.url.replace("/mcp", f"/{'k' * 32}/mcp?key=in-the-query")
        await refused(client.request("ping"), 404, "Not found. The MCP endpoint is /mcp")
        async with aiohttp.ClientSession() as http:
            upgrade = {"Connection": "Upgrade", "Upgrade": "websocket"}
            async with http.get(gateway.ws_url.replace("ws:", "http:"), headers=upgrade):
                await gateway.matched("Refused WebSocket .* with 401: Send a token")

        assert await sections(gateway) == [
            *["a-host-or-origin-is-refused"] * 2,
            "a-token-is-refused",
            "the-protocol-version-is-refused",
            "the-session-is-unknown",
            "the-protocol-version-is-refused",
            *["the-clients-url-or-transport-is-wrong"] * 3,
            "a-token-is-refused",
        ]
    assert gateway.log.count("with 403: Host") == 1
    assert "Refused 2 more within 60 s: Host 'mcp.test'" in gateway.log
    assert not re.search("a-wrong-token|anns-token|in-the-query|kkkk", gateway.log)


async def test_a_wrong_path_is_not_called_a_legacy_server_and_a_handshake_says_why_it_failed(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        async with ScriptedServer() as server:
            (config := tmp_path / "eragate.toml").write_text(
                f'[servers.typo]\nurl = "{server.url}x"\n'
                f'[servers.down]\nurl = "http://127.0.0.1:{unused.getsockname()[1]}/mcp"\n'
                '[log]\nformat = "json"'
            )
            async with eragate("serve", "--config", config, "--admin", "127.0.0.1:0") as gateway:
                await gateway.logged("answers as no MCP server of either era: The server answered HTTP 404")
                root = gateway.url.removesuffix("/typo/mcp")
                for name in ("typo", "down"):
                    async with Client(f"{root}/{name}/mcp") as client:
                        hello = {
                            "protocolVersion": "2025-11-25",
                            "capabilities": {"elicitation": {"url": {}}},
                        }
                        await client.request("initialize", hello).error()
                page = await admin(gateway, "/")
                assert "Correct the path in the upstream" in page
                assert cells(page, "Calls") == cells(page, "Errors") == ["1", "1"]
                assert sorted(cells(page, "Mount")) == ["down", "down", "typo"]
                assert "era probe of down" in cells(page, "Request")
                assert "1 more request failed while connecting" in await admin(gateway, "/?mount=down")
    typo, down = (json.loads(line) for line in gateway.log.splitlines() if '"initialize"' in line)
    assert "HTTP 404" in typo["cause"] and "check the path" in typo["cause"]
    assert down["cause"].startswith("Cannot reach the server") and down["capabilities"] == "elicitation.url"
    assert "is a legacy server" not in gateway.log


async def test_a_command_that_fails_points_to_its_own_lines_and_is_not_called_legacy():
    command = "--", "sh", "-c", "echo no such module >&2; exit 1"
    async with eragate("serve", "--admin", "127.0.0.1:0", *command) as gateway, Client(gateway.url) as client:
        await gateway.logged("The era of upstream")
        await client.request("initialize", {"protocolVersion": "2025-11-25", "capabilities": {}}).error()
        await gateway.logged("initialize failed")
        assert set(await sections(gateway)) == {"the-servers-command-fails"}
    assert "server: no such module" in gateway.log and "legacy session" not in gateway.log


async def test_a_question_that_a_modern_client_never_follows_up_shows_in_the_census():
    async with served() as (server, gateway), ModernClient(gateway.url) as client:
        await client.ask(meta=ENVELOPE | {CLIENT_CAPABILITIES: {"elicitation": {"form": {}}}}).result()
        await gateway.matched("server/discover ok .* capabilities=elicitation.form")
        for _ in range(2):
            reply = client.use("greet")
            (await server.next("tools/call")).input_required({"who": form()}, state="s")
            await reply.result()
        reply = client.ask("tools/call", {"name": "greet", "requestState": "s", "inputResponses": {}})
        (await server.next("tools/call")).result(text("Hello"))
        await reply.result()

        [row] = json.loads(await admin(gateway, "/status"))["census"]
        assert (row["name"], row["open_questions"]) == ("modern-wire", 1)
        assert "It has not followed up 1 question" in await admin(gateway, "/")


async def test_what_a_server_says_of_a_token_reaches_the_client_and_not_the_log():
    async with (
        ScriptedServer() as server,
        eragate("serve", "--upstream", server.url) as gateway,
        connect(gateway.url) as client,
    ):
        call = client.call("work")
        (await server.next("tools/call")).error(-32000, "Ada may not see the payroll", status=403)
        assert "payroll" in json.dumps(await call.next())
        await gateway.logged("tools/call denied")
    assert "payroll" not in gateway.log
