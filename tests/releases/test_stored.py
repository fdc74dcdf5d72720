"""A release ends with work open, and today's code goes on from its store, notes database and sign-in."""

import re
import signal

import aiohttp
from yarl import URL

from tests.gateway.ask.rig import answers_at, asks, submit, view
from tests.login.issuer import protected_server
from tests.releases.builds import TODAY, isolated
from tests.releases.peers import modern_call, via
from tests.support.processes import server_process
from tests.support.scripted import ScriptedServer, form, text, tool
from tests.support.wire import Client, connect

WORKSPACE = "file:///work/notes"
REPORT = {"workspaceUri": WORKSPACE, "title": "TPS report"}


def confirmation(asked, note):
    """The members of a 2026-07-28 retry that confirms the deletion of this note."""
    answer = {"action": "accept", "content": {"note_id": note, "confirm": True}}
    answers = dict.fromkeys(asked["inputRequests"], answer)
    return {"requestState": asked["requestState"], "inputResponses": answers}


async def test_todays_code_finishes_the_prompts_that_a_release_left_open(release, store, tmp_path):
    notes = {"ERAGATE_NOTES__DB": str(tmp_path / "notes.db")}
    async with (
        release.serve("--store", store, env=notes) as old,
        Client(old.url, headers={"Authorization": "Bearer ada"}) as legacy,
        Client(old.url) as modern,
    ):
        minutes = {"workspaceUri": WORKSPACE, "title": "Minutes", "body": "Ship it, Zoë."}
        created = (await modern_call(modern, "notes_create", minutes).result())["structuredContent"]["id"]
        spent = confirmation(await modern_call(modern, "notes_delete", REPORT).result(), "note-3")
        assert not (await modern_call(modern, "notes_delete", REPORT, **spent).result()).get("isError")
        unspent = confirmation(await modern_call(modern, "notes_delete", REPORT).result(), "note-7")

        await legacy.initialize()
        deletion = legacy.call("notes_delete", {"title": "TPS report"})
        await legacy.roots(await deletion.next("roots/list"), WORKSPACE)
        prompt = await deletion.next("elicitation/create")
        old.signal(signal.SIGKILL)
        await old.wait()

        async with TODAY.serve("--store", store, env=notes) as new:
            legacy, modern = via(legacy, new), via(modern, new)
            resumed = await legacy.resume(deletion)
            assert (await legacy.accept(prompt, note_id="note-14", confirm=True)).status == 202
            assert (await resumed.result())["structuredContent"] == {"deleted": "note-14"}

            assert (await modern_call(modern, "notes_delete", REPORT, **spent).error())["code"] == -32602
            finished = await modern_call(modern, "notes_delete", REPORT, **unspent).result()
            assert finished["structuredContent"] == {"deleted": "note-7"}

            kept = await legacy.request("resources/read", {"uri": f"notes://{created}"}).result()
            assert kept["contents"][0]["text"] == minutes["body"]
            for note in ("note-3", "note-7", "note-14"):
                gone = await legacy.request("resources/read", {"uri": f"notes://{note}"}).error()
                assert gone["code"] == -32002
            assert "Traceback" not in new.log


async def test_todays_code_finishes_the_questions_that_a_release_left_on_its_page(later_release, store):
    no_hold = {"ERAGATE_ASK__HOLD_SECONDS": "0"}
    async with ScriptedServer([tool("greet")], answers={"tools/call": asks({"who": form()})}) as server:
        arguments = "--upstream", server.url, "--ask", "link", "--store", store
        async with (
            later_release.serve(*arguments, env=no_hold) as old,
            Client(old.url, headers={"Authorization": "Bearer ada"}) as known,
            Client(old.url) as anonymous,
        ):
            pages = []
            for client in (known, anonymous):
                await client.initialize(capabilities={})
                pages.append(re.search(r"/ask/\w+", str(await client.call("greet").result()))[0])
            old.signal(signal.SIGKILL)
            await old.wait()

            async with TODAY.serve(*arguments, env=no_hold) as new:
                for client, page, name in zip((known, anonymous), pages, ("Zoë", "Bo"), strict=True):
                    link = URL(new.url).with_path(page)
                    assert form()["params"]["message"] in await view(link)
                    assert await submit(link, f0=name) == 303
                    finished = await via(client, new).call("greet").result()
                    assert finished["content"] == text("done")["content"]
                assert "Traceback" not in new.log
        assert [answers["who"]["content"]["name"] for answers in answers_at(server)] == ["Zoë", "Bo"]
        assert len(server.received("tools/call")) == 4


async def test_a_configured_key_signs_a_task_id_as_it_did(release):
    env = {"KEY": "k", "ADA": "ada-secret", "ERAGATE_AUTH__MODE": "tokens"}
    env |= {"ERAGATE_AUTH__TOKENS_ENV__ADA": "ADA", "ERAGATE_AUTH__TASK_KEY_ENV": "KEY"}
    task = {"resultType": "task", "taskId": "task.1", "status": "working"}
    async with ScriptedServer([tool("greet")], answers={"tools/call": task}) as server:
        ids = set()
        for build in (release, TODAY):
            async with (
                build.serve("--upstream", server.url, env=env) as gateway,
                Client(gateway.url, headers={"Authorization": "Bearer ada-secret"}) as client,
            ):
                ids.add((await modern_call(client, "greet", {}).result())["taskId"])
    assert len(ids) == 1 and "task.1" not in ids


async def status_after_a_call(build, arguments, client_name, reloads):
    async with build.serve(*arguments, "--admin", "127.0.0.1:0") as gateway:
        async with connect(gateway.url, name=client_name) as client:
            await client.call("greet").result()
        if reloads:
            gateway.signal(signal.SIGHUP)
            await gateway.logged("Reloaded")
        async with aiohttp.request("GET", URL(gateway.admin_url).with_path("/status")) as response:
            return await response.json()


async def test_todays_code_adds_to_the_migration_history_of_a_release(later_release, store):
    async with ScriptedServer([tool("greet")], answers={"tools/call": text("Hello")}) as server:
        arguments = "--upstream", server.url, "--store", store
        old = await status_after_a_call(later_release, arguments, "early", reloads=True)
        await status_after_a_call(TODAY, arguments, "late", reloads=False)
        new = await status_after_a_call(TODAY, arguments, "late", reloads=False)
    assert [event["kind"] for event in old["events"]] == ["reload"]
    assert new["events"] == old["events"]
    (early,) = old["census"]
    assert {row["name"]: row["calls"] for row in new["census"]} == {
        "early": early["calls"],
        "late": 2 * early["calls"],
    }
    assert sum(hour["translated"] for hour in new["traffic"]["hours"]) == 3 * early["calls"]


async def test_todays_code_uses_renews_and_revokes_the_sign_in_of_a_release(later_release, tmp_path):
    home = {"XDG_STATE_HOME": str(tmp_path)}
    async with protected_server() as issuer:
        link = r"http://\S+/authorize\S+"
        login = later_release.executable, "login", issuer.url, "--no-browser"
        async with server_process(*login, env=isolated(home), ready=[link]) as old:
            await view(re.search(link, old.log)[0])
            assert await old.wait() == 0

        (settings := tmp_path / "gateway.toml").write_text(
            f'upstreams.main = {{ url = "{issuer.url}", login = true }}'
        )
        async with TODAY.serve("--config", settings, env=home) as new, connect(new.url) as client:
            await client.call("count").result()
            assert issuer.rotations == 0
            issuer.expire()
            await client.call("count").result()
        assert (issuer.calls, issuer.sign_ins, issuer.rotations, issuer.replays) == (2, 1, 1, 0)
        status, _, errors = await TODAY.run("logout", issuer.url, env=home)
        assert (status, issuer.has_tokens) == (0, False), errors
