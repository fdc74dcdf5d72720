"""Given the same settings and traffic, today's gateway has a release's routes, metrics, status and log."""

import asyncio
import itertools
import json
import re
import signal
from typing import NamedTuple

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

from tests.gateway.front.authority import authority
from tests.releases.builds import TODAY
from tests.releases.peers import modern_call, sdk1_server
from tests.releases.shapes import lost, unseen
from tests.support.scripted import ScriptedServer, form, text, tool
from tests.support.waiting import expecting
from tests.support.wire import Client, connect

ANY_PORT = "127.0.0.1:0"
METHODS = ("GET", "HEAD", "POST", "DELETE", "OPTIONS")
NOT_SERVED = (404, 405)
MOUNT = ("public", "/NAME/mcp")


class Surface(NamedTuple):
    """What a running gateway showed."""

    routes: dict
    metrics: list
    status: dict
    log: list


@pytest.fixture(scope="module")
def surfaces(release, tmp_path_factory):
    """The release's, and today's."""
    return asyncio.run(observe_both(release, tmp_path_factory.mktemp("serving") / "gateway.toml"))


def test_every_route_answers_as_it_did(release, surfaces):
    old, new = surfaces
    served = {route: answer for route, answer in old.routes.items() if answer[0] not in NOT_SERVED}
    assert {(listener, path) for listener, _, path in served} == documented_routes(release)
    assert {route: new.routes[route] for route in served} == served


def test_every_metric_keeps_its_name_type_and_labels(release, surfaces):
    old, new = surfaces
    documented = re.findall(
        r"`(\w+)`", " ".join(row[0] for row in release.table("observability.md", "Metric"))
    )
    assert documented and set(documented) <= {name.removesuffix("_sum") for name, _, _ in old.metrics}
    assert [
        (name, kind, labels)
        for name, kind, labels in old.metrics
        if not any(kept[:2] == (name, kind) and labels.items() <= kept[2].items() for kept in new.metrics)
    ] == []


def test_the_status_keeps_its_fields(release, surfaces):
    old, new = surfaces
    # The brackets in that table hold values, not keys, and `input_required` is the protocol's word.
    cells = [re.sub(r"\(.*?\)", "", cell) for cell in itertools.chain(*release.table("migration.md", "Key"))]
    assert unseen(cells, old.status) <= {"input_required"}
    assert lost(old.status, new.status) == []


def test_the_json_log_keeps_its_fields_and_what_they_say_of_a_call(release, surfaces):
    old, new = surfaces
    assert unseen([row[0] for row in release.table("observability.md", "Field")], old.log) == set()
    assert lost(old.log, new.log) == []
    for call in (line for line in old.log if line["message"] == "call"):
        facts = {key: value for key, value in call.items() if key != "time" and not key.endswith("_ms")}
        assert any(facts.items() <= line.items() for line in new.log), facts


def documented_routes(release):
    """Each route's listener and path. The security page spells out what is under /.well-known/."""
    promise = re.search(r"^- the routes (.*?);", release.manual("design.md"), re.M | re.S)[1]
    public, _, admin = promise.partition("admin address")
    public += " ".join(re.findall(r"`/\.well-known/.+?`", release.manual("security.md")))
    return {
        (listener, path)
        for listener, words in (("public", public), ("admin", admin))
        for path in re.findall(r"`(/.*?)`", words)
        if path != "/.well-known/"
    }


async def observe_both(release, settings):
    async with (
        sdk1_server() as legacy,
        ScriptedServer([tool("greet"), tool("search")], answers={"tools/call": answer_call}) as modern,
        authority() as issuer,
    ):
        routes = documented_routes(release)
        mount = f'servers.NAME = {{ url = "{modern.url}", audience = "gateway" }}' if MOUNT in routes else ""
        settings.write_text(f"""
            upstreams.new = {{ url = "{modern.url}", era = "modern" }}
            upstreams.old = {{ url = "{legacy.url}", era = "legacy", weight = 0 }}
            rules = [{{ client = "relayed", upstream = "old" }}]
            shadow = {{ upstream = "new", tools = ["search"] }}
            auth = {{ mode = "jwt", issuer = "{issuer.issuer}", audience = "gateway" }}
            log.format = "json"
            {mount}
        """)
        headers = {"Authorization": f"Bearer {issuer.token(aud='gateway')}"}
        return await asyncio.gather(
            *(observe(build, settings, headers, routes) for build in (release, TODAY))
        )


def answer_call(exchange):
    params = exchange.params
    if params["name"] == "greet" and "inputResponses" not in params:
        exchange.input_required({"who": form()})
    elif code := params["arguments"].get("error"):
        exchange.error(code)
    else:
        exchange.result(text("Hello"), **params["arguments"].get("result", {}))


async def observe(build, settings, headers, routes):
    async with (
        build.serve("--config", settings, "--admin", ANY_PORT, "--listen-ws", ANY_PORT) as gateway,
        aiohttp.ClientSession(headers=headers) as http,
    ):
        listeners = {"public": URL(gateway.url), "admin": URL(gateway.admin_url)}
        gateway.signal(signal.SIGHUP)  # It gives the status an event.
        await gateway.logged("Reloaded")
        await make_calls(gateway, http, headers)
        if MOUNT in routes:
            async with Client(str(listeners["public"].with_path(MOUNT[1])), headers=headers) as client:
                await modern_call(client, "search", {}).result()
        status = await status_with_a_mismatch(http, listeners["admin"].with_path("/status"))
        async with http.get(listeners["admin"].with_path("/metrics")) as response:
            metrics = samples(await response.text())
        answers = {}
        for (listener, path), method in itertools.product(sorted(routes), METHODS):
            async with http.request(method, listeners[listener].with_path(path)) as response:
                answers[listener, method, path] = response.status, response.ok and response.content_type
    return Surface(answers, metrics, status, [json.loads(line) for line in gateway.log.splitlines()])


async def make_calls(gateway, http, headers):
    """Translated, relayed, mirrored and modern calls, with a prompt and with several outcomes."""
    async with connect(gateway.url, headers=headers) as client:
        call = client.call("greet")
        await client.accept(await call.next("elicitation/create"), name="Ada")
        await call.result()
        for arguments in ({"result": {"isError": True}}, {"error": -32602}, {"error": -32603}):
            await client.call("search", arguments).rest()
    async with connect(gateway.url, name="relayed", headers=headers) as client:
        await client.call("search", {"query": "tps"}).result()
    async with Client(gateway.url, headers=headers) as client:
        await modern_call(client, "search", {}).result()
        await modern_call(client, "greet", {}).result()
    async with http.ws_connect(gateway.ws_url, protocols=["mcp"]) as socket:
        await socket.send_json({"jsonrpc": "2.0", "id": 1, "method": "ping"})
        assert (await socket.receive_json())["result"] == {}


async def status_with_a_mismatch(http, url):
    """A read is mirrored after its caller has the answer, and only the status tells when."""
    async with expecting("/status to list the mirrored read"):
        while True:
            async with http.get(url) as response:
                status = await response.json()
            if status["shadow"]["mismatches"]:
                return status
            await asyncio.sleep(0.02)


def samples(exposition):
    """Each sample's name, type and labels. A histogram's bounds are not promised."""
    return [
        (sample.name, family.type, sample.labels | ({"le": "any"} if "le" in sample.labels else {}))
        for family in text_string_to_metric_families(exposition)
        for sample in family.samples
    ]
