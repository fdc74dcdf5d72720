"""`login` and `logout`, and the commands that use a sign-in without ever asking for one."""

import asyncio
import signal
import socket
from subprocess import PIPE

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LocalServer
from click.testing import CliRunner
from mcp import Client
from mcp.shared.auth import OAuthClientInformationFull
from mcp.shared.exceptions import MCPError

from gateway.cli.main import eragate as commands
from gateway.login import SignInFailed
from gateway.login.record import SignInKeeper
from gateway.login.sign_in import SignIn, announce_shared
from gateway.settings.models import CannotRun, OAuthSettings, UpstreamSettings
from tests.support.processes import ERAGATE, eragate, run
from tests.support.waiting import PATIENCE, expecting


async def test_login_opens_the_browser_and_logout_revokes(desktop, issuer):
    login = asyncio.create_task(run(ERAGATE, "login", issuer.url))
    await desktop.visit(link := await desktop.tab())
    status, output, _ = await login
    assert (status, link in output, desktop.record["format"]) == (0, True, 1)

    _, output, _ = await run(ERAGATE, "logout", issuer.url + "/")
    assert "has revoked" in output
    assert not issuer.has_tokens and not list(desktop.sign_ins.glob("*.json"))


async def test_a_registered_client_signs_in_by_a_pasted_address(desktop, issuer, launch, monkeypatch):
    monkeypatch.setenv("SECRET", "swordfish")
    with socket.create_server(("127.0.0.1", 0)) as free:
        redirect = f"http://localhost:{free.getsockname()[1]}/back"
    issuer.clients["ours"] = OAuthClientInformationFull(
        client_id="ours",
        client_secret="swordfish",
        token_endpoint_auth_method="client_secret_post",
        redirect_uris=[redirect],
        scope="read",
    )
    flags = ("--client-id", "ours", "--client-secret-env", "SECRET", "--redirect-url", redirect)
    login = await asyncio.create_subprocess_exec(
        ERAGATE, "login", issuer.url, "--no-browser", *flags, stdin=PIPE, stdout=PIPE, stderr=PIPE
    )
    # The same patience as for any command that is run to its end.
    async with expecting("the sign-in", 3 * PATIENCE), aiohttp.ClientSession() as http:
        while not (link := (await login.stdout.readline()).decode().strip()).startswith("http"):
            assert not login.stdout.at_eof()
        async with http.get(link, allow_redirects=False) as page:
            _, errors = await login.communicate(f'oops\n "{page.headers["Location"]}" \r\n'.encode())
    assert (login.returncode, desktop.tabs) == (0, [])
    assert b"no sign-in that is still open" in errors
    assert "swordfish" not in str(desktop.record)

    issuer.expire()
    copy = await launch(issuer.url)
    await copy.greet()
    assert (await copy.call(), issuer.rotations, list(issuer.clients)) == ("1", 1, ["ours"])


async def test_check_and_compare_use_the_sign_in(issuer, signed_in):
    (checked, report, _), (compared, _, errors) = await asyncio.gather(
        run(ERAGATE, "check", "--upstream", issuer.url),
        run(ERAGATE, "compare", "--upstream", issuer.url, "--repeats", "2"),
    )
    assert (checked, compared) == (0, 0), (report, errors)
    assert "login = true" in report


@pytest.mark.parametrize("era", ["modern", "legacy"])
async def test_serve_uses_a_sign_in_only_where_it_is_told_to(desktop, issuer, signed_in, tmp_path, era):
    upstream = f'url = "{issuer.url}"\nera = "{era}"\n'
    (config := tmp_path / "gateway.toml").write_text(
        f"[upstreams.plain]\n{upstream}[servers.ours]\n{upstream}login = true\n"
    )
    async with eragate("serve", "--config", config) as gateway, aiohttp.ClientSession() as http:
        await gateway.logged("every caller acts as the account")
        hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {}}
        message = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
        async with http.post(gateway.url, json=message) as plain:
            assert plain.status == 401
        async with Client(gateway.url.replace("/mcp", "/ours/mcp"), mode="legacy") as client:
            issuer.expire()
            gateway.signal(signal.SIGHUP)
            await asyncio.gather(*(client.call_tool("count") for _ in range(5)))
            assert (issuer.calls, issuer.rotations, issuer.replays) == (5, 1, 0)
            issuer.revoke_all()
            with pytest.raises(MCPError, match=f"expired or was revoked. Run `eragate login {issuer.url}`"):
                await client.call_tool("count")
    assert desktop.tabs == []


@pytest.fixture
async def machine_issuer():
    """An issuer that gives any client a token. `metadata` is what it publishes."""
    metadata, forms = {}, []

    async def answer(request):
        if request.path == "/token":
            forms.append((request.headers.get("Authorization"), dict(await request.post())))
            return web.json_response({"access_token": f"token-{len(forms)}"})
        if "protected-resource" in request.path:
            return web.json_response({"resource": server.url, "authorization_servers": [metadata["issuer"]]})
        return web.json_response(metadata, status=401 if request.path == "/mcp" else 200)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    async with LocalServer(app) as server:
        origin = str(server.make_url(""))
        server.url, server.metadata, server.forms = f"{origin}/mcp", metadata, forms
        metadata |= {"issuer": origin, "token_endpoint": f"{origin}/token"}
        yield server


async def test_a_machines_secret_goes_only_to_the_issuer_where_it_first_worked(
    desktop, machine_issuer, monkeypatch
):
    monkeypatch.setenv("SECRET", "s")
    oauth = OAuthSettings(client_id="m", client_secret_env="SECRET", client_credentials=True, scopes=("a",))
    keeper = SignInKeeper(UpstreamSettings(url=machine_issuer.url, oauth=oauth))
    await asyncio.to_thread(keeper.refresh, None, None)
    form = {"grant_type": "client_credentials", "scope": "a", "resource": machine_issuer.url}
    assert (keeper.read().authorization, machine_issuer.forms) == ("Bearer token-1", [("Basic bTpz", form)])

    machine_issuer.metadata["issuer"] += "/other"
    with pytest.raises(SignInFailed, match="only at its own issuer"):
        await asyncio.to_thread(keeper.refresh, "Bearer token-1", None)
    assert len(machine_issuer.forms) == 1


@pytest.mark.parametrize("names_issuer", [False, True])
async def test_a_machine_gets_no_token_for_more_than_its_server(
    desktop, machine_issuer, names_issuer, monkeypatch
):
    monkeypatch.setenv("SECRET", "s")
    origin = machine_issuer.metadata["issuer"]
    oauth = {"client_id": "m", "client_secret_env": "SECRET", "client_credentials": True}
    oauth |= {"issuer": origin} if names_issuer else {}
    keeper = SignInKeeper(UpstreamSettings(url=machine_issuer.url, oauth=oauth))
    machine_issuer.url = origin
    with pytest.raises(SignInFailed, match=r"different resource\. Give --resource"):
        await asyncio.to_thread(keeper.refresh, None, None)
    assert machine_issuer.forms == []


@pytest.mark.parametrize("is_machine", [False, True])
def test_a_missing_sign_in_is_announced_only_if_it_takes_a_person(desktop, caplog, is_machine):
    oauth = OAuthSettings(client_id="m", client_secret_env="SECRET", client_credentials=is_machine)
    announce_shared("main", SignIn(UpstreamSettings(url="http://127.0.0.1:9/mcp", oauth=oauth)))
    assert ("has no sign-in yet" in caplog.text) is not is_machine


async def test_a_page_that_is_neither_https_nor_loopback_is_never_opened(desktop, machine_issuer, tmp_path):
    machine_issuer.metadata["authorization_endpoint"] = (tmp_path / "page.html").as_uri()
    with pytest.raises(SignInFailed, match="http or https URL"):
        await asyncio.to_thread(
            SignInKeeper(UpstreamSettings(url=machine_issuer.url)).begin, None, None, False
        )
    assert not list(desktop.sign_ins.glob("*.json"))


@pytest.mark.parametrize(
    ("content", "complaint"),
    [("{", "damaged"), ('{"format": 1, "tokens": {"a": 1}}', "damaged"), ('{"format": 2}', "newer eragate")],
)
def test_an_unreadable_record_is_named_and_kept_until_logout(desktop, content, complaint):
    url = "http://127.0.0.1:9/mcp"
    file = SignInKeeper(UpstreamSettings(url=url)).file.path
    file.parent.mkdir(parents=True)
    file.write_text(content)
    with pytest.raises(SignInFailed, match=complaint):
        SignInKeeper(UpstreamSettings(url=url)).begin(None, None, True)
    assert file.read_text() == content
    assert CliRunner().invoke(commands, ["logout", url]).exit_code == 0
    assert not file.exists()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["login", "example"], "not an http"),
        (["login", "http://127.0.0.1:9", "--client-credentials"], "needs client_id"),
        (["login", "http://127.0.0.1:9", "--redirect-url", "http://127.0.0.1/back"], "loopback URL"),
        (["stdio", "--header", "Authorization:${NOT_SET}"], "variable NOT_SET is not set"),
        (["login", "http://127.0.0.1:9", "--param", "audience"], "NAME=VALUE"),
        (["login", "http://127.0.0.1:9", "--param", "resource=x"], "resource names the resource"),
    ],
)
def test_a_mistaken_flag_is_named(desktop, arguments, complaint):
    with pytest.raises(CannotRun, match=complaint):
        CliRunner().invoke(commands, arguments, catch_exceptions=False)
