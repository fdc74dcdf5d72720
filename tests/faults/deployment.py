"""Gateways as real processes that a test kills and restarts, and a server that counts its effects."""

import asyncio
import json
import signal
import socket
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path

import aiohttp
from yarl import URL

from tests.support.peers import program, sdk1_python
from tests.support.processes import eragate, server_process
from tests.support.scripted import ScriptedServer, form, text, tool
from tests.support.waiting import eventually

UPDATED = "notifications/resources/updated"


class Server(ScriptedServer):
    """`plain` has its effect at once, and `confirm` after a form. The test answers `manual`."""

    def __init__(self, seconds=0):
        super().__init__(
            [tool(name) for name in ("plain", "confirm", "manual")],
            answers={"tools/call": self._call, "subscriptions/listen": self._listen},
        )
        self.effects = Counter()
        self.seconds = seconds

    async def update(self, uri):
        """Tell every open listen for `uri`, once there is one."""

        def listens():
            return [
                listen
                for listen in self.received("subscriptions/listen")
                if uri in listen.params["notifications"].get("resourceSubscriptions", ())
                and not listen.closed.is_set()
            ]

        for listen in await eventually(listens, f"a listen for {uri}"):
            await listen.notify(UPDATED, uri=uri)

    async def _listen(self, exchange):
        await exchange.acknowledge()

    async def _call(self, exchange):
        params = exchange.params
        if params["name"] == "manual":
            self.waiting.append(exchange)
            self._arrived.set()
        elif params["name"] == "confirm" and "inputResponses" not in params:
            exchange.input_required({"who": form()}, state="state")
        else:
            self.effects[key := params["arguments"]["key"]] += 1
            await asyncio.sleep(self.seconds)
            exchange.result(text(key))


class Replica:
    """It comes back on the same port."""

    def __init__(self, arguments, env):
        self.process = None
        self.url = None
        self._arguments = arguments
        self._env = env
        self._running = AsyncExitStack()

    async def start(self):
        listen = f"127.0.0.1:{URL(self.url).port if self.url else 0}"
        starting = eragate("serve", "--listen", listen, *self._arguments, env=self._env)
        self.process = await self._running.enter_async_context(starting)
        self.url = self.process.url

    async def stop(self, number=signal.SIGKILL):
        self.process.signal(number)
        status = await self.process.wait()
        await self.close()
        return status

    async def restart(self, number=signal.SIGKILL):
        await self.stop(number)
        await self.start()

    async def close(self):
        await self._running.aclose()
        assert self.process is None or "Traceback" not in self.process.log


def settings_file(folder, server, more=""):
    """`more` is TOML in dotted keys."""
    path = Path(folder, "gateway.toml")
    path.write_text(f'upstreams.main = {{ url = "{server.url}", era = "modern" }}\n{more}\n')
    return path


@asynccontextmanager
async def replicas(count, *arguments, env=None):
    async with AsyncExitStack() as stack:
        made = [Replica(arguments, env) for _ in range(count)]
        for replica in made:
            stack.push_async_callback(replica.close)
            stack.callback(_kill, replica)
        await asyncio.gather(*(replica.start() for replica in made))
        yield made


def _kill(replica):
    """Draining would only slow the test's end."""
    try:
        if replica.process:
            replica.process.signal(signal.SIGKILL)
    except ProcessLookupError:
        return


def free_port():
    """For a program that takes no port 0."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@asynccontextmanager
async def balancer(folder, gateways):
    """The URL of an nginx that takes them in turn, set up as docs/production.md says."""
    port = free_port()
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = " ".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    servers = " ".join(f"server 127.0.0.1:{URL(each.url).port} max_fails=0;" for each in gateways)
    (folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; error_log stderr notice; pid {folder}/nginx.pid;
        events {{ worker_connections 4096; }}
        http {{
            access_log off; {temporary}
            upstream eragate {{ {servers} keepalive 64; }}
            server {{
                listen 127.0.0.1:{port};
                location / {{
                    proxy_pass http://eragate;
                    proxy_http_version 1.1;
                    proxy_buffering off;
                    proxy_set_header Host $http_host;
                    proxy_set_header Connection "";
                }}
            }}
        }}""")
    command = program("nginx"), "-e", "stderr", "-p", folder, "-c", folder / "nginx.conf"
    async with server_process(*command, ready=["nginx/"]):
        yield f"http://127.0.0.1:{port}/mcp"


class Crowd:
    """Sessions of the official 1.x client; see sdk1_crowd.py."""

    def __init__(self, process):
        self.process = process

    async def finish(self):
        """What each call gave, by its key."""
        self.process.signal(signal.SIGUSR1)
        await self.process.logged("all done")
        lines = [line for line in self.process.log.splitlines() if line.startswith("finished ")]
        return dict(json.loads(line.removeprefix("finished ")) for line in lines)


@asynccontextmanager
async def crowd(url, plan, sessions):
    script = Path(__file__).with_name("sdk1_crowd.py")
    async with server_process(sdk1_python(), script, url, plan, sessions, ready=["started"]) as process:
        yield Crowd(process)


@contextmanager
def at(client, replica):
    """Within the block, the client's requests go to this replica."""
    home, client.url = client.url, replica.url
    try:
        yield client
    finally:
        client.url = home


async def ask(client, key="once"):
    """A call that now waits for a person, and its prompt."""
    call = client.call("confirm", {"key": key})
    return call, await call.next("elicitation/create")


async def fetch(url, path):
    async with aiohttp.ClientSession() as http, http.get(URL(url).with_path(path)) as response:
        return response.status, await response.text()


async def until_readiness(url, status):
    """The body of `/readyz`, once it has this status."""

    async def answer_with_status():
        answer = await fetch(url, "/readyz")
        return answer if answer[0] == status else None

    return (await eventually(answer_with_status, f"/readyz to give {status}"))[1]
