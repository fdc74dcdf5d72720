"""A different secret in every place that can hold one, and servers that quote them whenever they fail."""

import asyncio
import json
import re
import signal
import sys
from collections import defaultdict
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web

from gateway.login.record import RecordFile, SignInRecord
from tests.releases.builds import TODAY
from tests.support.redis import redis_server
from tests.support.scripted import ScriptedServer, form, text, tool
from tests.support.waiting import eventually, expecting
from tests.support.wire import connect

BUILD = TODAY
TELLTALE = [sys.executable, "-S", str(Path(__file__).with_name("telltale.py"))]
VARIABLES = (
    *("CLIENT", "TASKS", "STORE", "UPSTREAM", "HEADER", "OAUTH", "REMOVED", "ADDED", "FLAG", "FLAG_ENV"),
    *("ENTRY_HEADER", "ENTRY_QUERY", "ENTRY_ENV", "ENTRY_ARGUMENT", "BRIDGE", "DISABLED", "BROKEN"),
)
OWN = {
    "keyed": {"entry_env", "entry_argument", "written_env", "written_argument", "env_file"},
    "local": {"settings_env"},
}
FAILURES = ("401", "403", "error", "is_error", "500")


def secret(place):
    return f"planted.{place.lower()}.x"


def planted_in(content):
    """The trace folds long lines within a column."""
    return set(re.findall(r"planted\.(\w+)\.x", content + re.sub(r"[\s│|]", "", content)))


def fail(exchange):
    quoted = [*exchange.headers.values(), *exchange._request.query.values()]
    words = " ".join(value for value in quoted if "planted" in value)
    match how := exchange.params.get("name", "401"):
        case "401" | "403":
            body = {"jsonrpc": "2.0", "id": exchange.id, "error": {"code": -32001, "message": words}}
            challenge = {"WWW-Authenticate": f'Bearer error_description="{words}"'} if how == "401" else {}
            exchange.http(int(how), json.dumps(body), challenge)
        case "error" | "500":
            exchange.error(-32603, words, {"sent": words}, status=200 if how == "error" else 500)
        case "is_error":
            exchange.result(text(words), isError=True)
        case "ask":
            exchange.input_required({"who": form()}, "state")
        case _:
            exchange.result(text(f"{exchange.params['arguments']['word']} is wrong"), isError=True)


@asynccontextmanager
async def span_collector(found):
    async def take(request):
        found["spans"] += (await request.read()).decode(errors="replace")
        return web.Response()

    app = web.Application()
    app.router.add_post("/v1/traces", take)
    await (runner := web.AppRunner(app)).setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def write_servers_file(folder, url):
    (folder / ".env").write_text(f"DB_PASSWORD={secret('env_file')}")
    program, *start = [*TELLTALE, str(folder)]
    entries = {
        "remote": {
            "url": f"{url}?q=${{ENTRY_QUERY}}&api_key={secret('written_query')}",
            "headers": {"X-Id": "${ENTRY_HEADER}", "X-Api-Key": secret("written_header")},
        },
        "bridged": {"command": "npx", "args": ["mcp-remote", url, "--header", "X-Id:${BRIDGE}"]},
        "keyed": {
            "command": program,
            "args": [*start, "keyed", "${ENTRY_ARGUMENT}", "--token", secret("written_argument")],
            "env": {"T": "${ENTRY_ENV}", "API_KEY": secret("written_env")},
            "envFile": ".env",
        },
        "plain": {"command": program, "args": [*start, "plain"]},
        "off": {"url": url, "headers": {"X-Id": "${DISABLED}"}, "disabled": True},
        "broken": {"url": url, "headers": {"X-Id": "${BROKEN}", "X-More": "${NOT_SET}"}},
    }
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": entries}))


def write_settings(folder, url, store, changing):
    for name in ("client_file", "upstream_file"):
        (folder / name).write_text(secret(name))
    (file := folder / "eragate.toml").write_text(f"""
        servers_file = "mcp.json"
        store = "{store}"
        store_password_env = "STORE"
        [log]
        level = "debug"
        [auth]
        mode = "tokens"
        tokens_env = {{ ada = "CLIENT" }}
        tokens_file = {{ bo = "client_file" }}
        task_key_env = "TASKS"
        [upstreams.top]
        url = "{url}"
        token_env = "UPSTREAM"
        headers_env = {{ X-Id = "HEADER" }}
        headers = {{ X-Api-Key = "{secret("settings_header")}" }}
        [servers.filed]
        url = "{url}"
        token_file = "upstream_file"
        [servers.signed]
        url = "{url}?signed"
        login = true
        [servers.machine]
        url = "{url}?machine"
        oauth = {{ client_id = "gateway", client_secret_env = "OAUTH" }}
        [servers.keyed]
        shared_state = true
        [servers.plain]
        shared_state = true
        [servers.local]
        shared_state = true
        command = {json.dumps([*TELLTALE, str(folder), "local"])}
        env = {{ SERVICE_TOKEN = "{secret("settings_env")}" }}
        [servers.{changing.lower()}]
        url = "{url}"
        token_env = "{changing}"
    """)
    return file


def sign_in(url):
    tokens = {"access_token": secret("sign_in"), "issuer": url, "client_id": "gateway"}
    with (file := RecordFile(url)).locked():
        file.write(SignInRecord(tokens=tokens))


async def provoke(gateway, found, mounts, tools):
    """Have each mount fail in each way, for a client that has listed the tools and for one that has not."""
    root, headers = gateway.url.partition("/mcp")[0], {"Authorization": f"Bearer {secret('CLIENT')}"}
    for mount in mounts:
        async with connect(f"{root}{mount}/mcp", headers=headers) as client:
            await client.call("unlisted", {"word": secret("unlisted_password")}).rest()
            await client.request("tools/list").rest()
            await client.call("sign_in", {"word": secret("password")}).rest()
            for name in tools:
                await (reply := client.call(name)).rest()
                found["a client's errors"] += f"{reply.headers} {reply.body}"


async def open_a_browser(folder, url, env):
    """`eragate stdio`, for a client that cannot show the question."""
    browser = folder / "browser"
    browser.write_text(f"#!/bin/sh\nexec {' '.join(TELLTALE)} {folder} browser\n")
    browser.chmod(0o755)
    flags = ["--header", "X-Flag: ${FLAG}", "--header-env", "X-Other:FLAG_ENV", "--ask", "browser"]
    (settings := folder / "stdio.toml").write_text(
        f'store_password_env = "STORE"\n[upstreams.top]\nurl = "{url}"\ntoken_env = "UPSTREAM"'
    )
    named = {name: env[name] for name in ("FLAG", "FLAG_ENV", "STORE", "UPSTREAM")}
    host = await asyncio.create_subprocess_exec(
        *(BUILD.executable, "stdio", "--config", settings, *flags),
        env={"BROWSER": str(browser), "XDG_STATE_HOME": str(folder), **named},
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
    )

    def send(**message):
        host.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    try:
        hello = {"protocolVersion": "2025-11-25", "capabilities": {}}
        send(id=1, method="initialize", params=hello | {"clientInfo": {"name": "host", "version": "1"}})
        async with expecting("the handshake"):
            await host.stdout.readline()
        send(method="notifications/initialized")
        send(id=2, method="tools/call", params={"name": "ask"})
        await eventually(lambda: any(folder.glob("browser-*.json")), "the browser")
    finally:
        host.kill()
        await host.wait()


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("workers", [1, 2] if sys.platform == "linux" else [1])
async def test_no_secret_gets_out(tmp_path, workers):
    found = defaultdict(str)
    tools = [tool("sign_in", word={"type": "string", "format": "password"}), *map(tool, FAILURES)]
    async with (
        ScriptedServer(tools, answers={"tools/call": fail}) as server,
        redis_server(password=secret("STORE")) as redis,
        span_collector(found) as collector,
        aiohttp.ClientSession() as http,
    ):
        env = {name: secret(name) for name in VARIABLES}
        env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": collector, "OTEL_BSP_SCHEDULE_DELAY": "50"}
        await open_a_browser(tmp_path, server.url, env)
        del env["FLAG"], env["FLAG_ENV"]
        sign_in(f"{server.url}?signed")
        write_servers_file(tmp_path, server.url)
        settings = write_settings(tmp_path, server.url, redis.url, "REMOVED")
        outputs = {name: tmp_path / name for name in ("trace", "record")}
        flags = ["--admin", "127.0.0.1:0", "--workers", str(workers)]
        flags += [word for name, file in outputs.items() for word in (f"--{name}", file)]
        remote, children = ["", "/remote", "/bridged", "/filed", "/signed"], ["/keyed", "/plain", "/local"]

        async with BUILD.serve("--config", settings, *flags, env=env) as gateway:
            await provoke(gateway, found, [*remote, "/removed"], FAILURES[::-1])
            await provoke(gateway, found, children, ["error"])
            earlier = set(tmp_path.glob("*-*.json"))
            # The changed command gets a new child.
            write_settings(tmp_path, server.url, redis.url, "ADDED")
            settings.write_text(settings.read_text().replace('"local"]', '"local", "again"]'))
            gateway.signal(signal.SIGHUP)
            await gateway.matched("(?i)reloaded")
            await provoke(gateway, found, ["/added"], FAILURES)
            await provoke(gateway, found, children, ["error", "die"])
            await eventually(lambda: "tools/call die" in found["spans"], "the spans")
            for page in ("", "status", "metrics"):
                async with http.get(f"{gateway.admin_url.rstrip('/')}/{page}") as reply:
                    assert reply.status == 200
                    found[f"/{page}"] = await reply.text()
        found["log"] = gateway.log

        server.answers["tools/list"] = fail
        del env["REMOVED"]
        found["check"] = str(await BUILD.run("check", "--verbose", "--config", settings, env=env))
        with_password = redis.url.replace("//", f"//:{secret('store_url')}@")
        for command in (["check"], ["serve", "--listen", "127.0.0.1:0"]):
            found["check"] += str(await BUILD.run(*command, "--store", with_password))

    found |= {name: file.read_text() for name, file in outputs.items()}
    leaks = {place: planted_in(content) for place, content in found.items()}
    for file in tmp_path.glob("*-*.json"):
        name, got = file.name.partition("-")[0], planted_in(file.read_text())
        assert {it for it in OWN.get(name, ()) if "env" in it} <= got
        # Until the reload, nothing said that ADDED holds a secret.
        allowed = OWN.get(name, set()) | ({"added"} if file in earlier and name != "browser" else set())
        leaks[f"{name}'s environment"] = leaks.get(f"{name}'s environment", set()) | (got - allowed)
    assert {place: sorted(names) for place, names in leaks.items() if names} == {}
    assert {file.name.partition("-")[0] for file in set(tmp_path.glob("*-*.json")) - earlier} >= {"local"}
    assert all("REDACTED" in found[place] for place in ("log", "trace", "record", "a client's errors"))
