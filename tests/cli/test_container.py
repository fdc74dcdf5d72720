"""The commands and settings of the Containerfile and of config/compose.yaml, run as plain processes."""

import json
import re
import socket
import sys
import tomllib
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

import pytest

from gateway.settings.models import Limits
from tests.cli.test_examples import nginx_command
from tests.support.peers import ROOT, compose_program
from tests.support.processes import ERAGATE, run, server_process
from tests.support.scripted import ScriptedServer, form, text
from tests.support.wire import Client, connect

CONFIG = ROOT / "config"
VARIABLES = {"CLIENT_TOKEN": "c", "REDIS_PASSWORD": "r", "SERVER_URL": "http://127.0.0.1:9"}
REPLICAS = ("replica-1", "replica-2")


def instruction(name):
    """What follows that word in the Containerfile."""
    lines = (ROOT / "Containerfile").read_text().replace("\\\n", "")
    [arguments] = re.findall(f"^{name} (.*)", lines, re.M)
    return arguments


def image_environment(port):
    name, address = instruction("ENV").split("=")
    assert address == f"0.0.0.0:{instruction('EXPOSE')}"
    return {name: f"127.0.0.1:{port}"}


def free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


async def test_the_images_command_serves_and_its_health_check_tells_whether_it_does():
    assert json.loads(instruction("ENTRYPOINT"))[-1] == "eragate"
    _, *check = json.loads(instruction("HEALTHCHECK").partition(" CMD ")[2])
    async with server_process(ERAGATE, *json.loads(instruction("CMD")), env=image_environment(0)) as gateway:
        environment = image_environment(re.search(r":(\d+)/", gateway.url)[1])
        assert await run(sys.executable, *check, env=environment) == (0, "", "")
    status, _, errors = await run(sys.executable, *check, env=environment)
    assert status == 1 and "ConnectionRefusedError" in errors


def test_the_balancer_treats_requests_as_the_nginx_example_does():
    def directives(name):
        pattern = r"^ +((?:proxy|client|large|ignore|keepalive).*);"
        return set(re.findall(pattern, (CONFIG / name).read_text().partition("location = /ws")[0], re.M))

    assert directives("balancer.conf") > directives("nginx.conf") > set()


async def compose_config(variables):
    files = "--file", CONFIG / "compose.yaml", "--env-file", "/dev/null"
    return await run(compose_program("docker-compose"), *files, "config", "--format", "json", env=variables)


@pytest.mark.parametrize("name", VARIABLES)
async def test_compose_names_a_variable_that_is_missing(name):
    status, _, errors = await compose_config({**VARIABLES, name: ""})
    assert status != 0 and f"required variable {name}" in errors


async def test_with_the_compose_file_one_replica_takes_the_answer_to_the_others_prompt(tmp_path):
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        server = await enter(ScriptedServer())
        variables = {**VARIABLES, "SERVER_URL": server.url, "SERVER_TOKEN": "s"}
        status, output, errors = await compose_config(variables)
        assert (status, errors) == (0, "")
        services = json.loads(output)["services"]
        store_port, front_port = free_ports(2)

        valkey, *options = services["valkey"]["command"]
        options += "--bind", "127.0.0.1", "--port", store_port
        await enter(
            server_process(compose_program(valkey), *options, cwd=tmp_path, ready=["Ready to accept"])
        )

        [main_file, site_file], [published] = services["balancer"]["volumes"], services["balancer"]["ports"]
        assert Path(main_file["source"]).samefile(CONFIG / "nginx-main.conf")
        assert published["host_ip"] == "127.0.0.1"
        site = Path(site_file["source"]).read_text()
        site = site.replace(f"listen {published['target']};", f"listen 127.0.0.1:{front_port};")
        replicas = []
        for service in map(services.get, REPLICAS):
            replicas.append(replica := await enter(replica_process(service, store_port)))
            address = f"{service['networks']['default']['ipv4_address']}:{instruction('EXPOSE')}"
            site = site.replace(address, replica.url.split("/")[2])
        assert re.findall(r"(?:server|listen) ([\d.]+)", site) == ["127.0.0.1"] * 3
        (tmp_path / "site.conf").write_text(site)
        await enter(server_process(*nginx_command(tmp_path, tmp_path / "site.conf"), ready=["nginx/"]))

        front = f"http://127.0.0.1:{front_port}/mcp"
        stranger = await enter(Client(front))
        assert (await stranger.request("ping")).status == 401
        client = await enter(connect(front, headers={"Authorization": "Bearer c"}))
        client.url = replicas[0].url
        call = client.call("greet")
        (await server.next("tools/call")).input_required({"who": form()})
        prompt = await call.next("elicitation/create")
        client.url = replicas[1].url
        await client.accept(prompt, name="Ada")
        retry = await server.next("tools/call")
        retry.result(text("Hello"))
        assert await call.result() == text("Hello")
        assert retry.headers["Authorization"] == "Bearer s"


def replica_process(service, store_port):
    [settings] = service["volumes"]
    limits = Limits(**tomllib.loads(Path(settings["source"]).read_text())["limits"])
    assert int(service["stop_grace_period"].removesuffix("s")) > limits.drain_seconds
    command = [word.replace(settings["target"], settings["source"]) for word in service["command"]]
    environment = image_environment(0) | service["environment"]
    store = environment["ERAGATE_STORE"]
    assert "//valkey:6379/" in store
    environment["ERAGATE_STORE"] = store.replace("valkey:6379", f"127.0.0.1:{store_port}")
    return server_process(ERAGATE, *command, env=environment)
