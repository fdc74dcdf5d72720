"""The manual's recipe for a sign-in proxy, in a real nginx. A stand-in answers as oauth2-proxy does."""

import re
import socket

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.cli.test_examples import nginx_command
from tests.gateway.ask.rig import TPS
from tests.gateway.front.authority import AUDIENCE, authority
from tests.gateway.front.harness import bearer
from tests.support.peers import ROOT
from tests.support.processes import eragate, server_process
from tests.support.wire import connect

MANUAL = (ROOT / "docs/ask.md").read_text()


def sign_in_proxy():
    async def check(request):
        user = request.cookies.get("user")
        return (
            web.Response(status=202, headers={"X-Auth-Request-User": user})
            if user
            else web.Response(status=401)
        )

    async def sign_in(request):
        return web.Response(text="Sign in")

    app = web.Application()
    app.add_routes([web.get("/oauth2/auth", check), web.route("*", "/oauth2/sign_in", sign_in)])
    return TestServer(app)


async def test_the_manuals_recipe_lets_only_the_caller_answer(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:  # nginx takes no port 0
        front = f"127.0.0.1:{probe.getsockname()[1]}"
    toml, locations = (re.search(f"```{kind}\n(.*?)```", MANUAL, re.S)[1] for kind in ("toml", "nginx"))
    async with authority() as issuer, sign_in_proxy() as proxy, eragate("notes") as notes:
        auth = f"[auth]\nmode = 'jwt'\nissuer = '{issuer.issuer}'\naudience = '{AUDIENCE}'\n"
        (file := tmp_path / "eragate.toml").write_text(
            toml.replace("https://mcp.example.com", f"http://{front}") + auth
        )
        async with (
            eragate("serve", "--config", file, "--upstream", notes.url) as gateway,
            connect(gateway.url, capabilities={}, headers=bearer(issuer.token("alice"))) as client,
            aiohttp.ClientSession(headers={"Origin": f"http://{front}", "X-Visitor": "alice"}) as browser,
        ):
            locations = locations.replace("127.0.0.1:4180", f"127.0.0.1:{proxy.port}")
            upstream = f"upstream eragate {{ server {gateway.url.split('/')[2]}; }}"
            (site := tmp_path / "site.conf").write_text(
                f"{upstream} server {{ listen {front}; {locations} }}"
            )
            url = re.search(r"http://\S+/ask/\w+", str(await client.call("notes_delete", TPS).result()))[0]
            answer, statuses = {"action": "accept", "number": 1, "f0": "2", "f1": "on"}, []
            async with server_process(*nginx_command(tmp_path, site), ready=["nginx/"]):
                for cookie in ("", "user=bob", "user=alice"):
                    async with browser.post(url, data=answer, headers={"Cookie": cookie}) as response:
                        statuses.append(response.status)
            assert statuses == [403, 403, 200]
            assert (await client.call("notes_delete", TPS).result())["content"][0][
                "text"
            ] == "Deleted note-14."
    assert "'alice', as the proxy's X-Visitor says, answered accept" in gateway.log
