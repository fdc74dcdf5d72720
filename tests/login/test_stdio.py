"""`eragate stdio` in front of a server that wants a sign-in, with hosts that start and kill it at will."""

import asyncio
import json
import stat

from yarl import URL

from tests.support.waiting import eventually


async def test_five_copies_cause_one_sign_in_and_live_through_ten_rotations(desktop, issuer, launch):
    copies = [await launch(issuer.url) for _ in range(5)]
    greeting = asyncio.gather(*(copy.greet() for copy in copies))
    assert "You are signed in" in await desktop.visit(await desktop.tab())
    await greeting
    await asyncio.gather(*(copy.until_admitted() for copy in copies))
    counts = []
    for _ in range(10):
        issuer.expire()
        counts += await asyncio.gather(*(copy.call() for copy in copies))
    assert sorted(map(int, counts)) == list(range(1, 51))
    assert (len(desktop.tabs), len(issuer.clients), issuer.sign_ins) == (1, 1, 1)
    assert (issuer.rotations, issuer.replays) == (10, 0)
    modes = {stat.S_IMODE(file.stat().st_mode) for file in desktop.sign_ins.iterdir()}
    assert (modes, stat.S_IMODE(desktop.sign_ins.stat().st_mode)) == ({0o600}, 0o700)


async def test_a_kill_between_a_rotation_and_its_saving_costs_one_sign_in(desktop, issuer, launch, signed_in):
    before = desktop.record
    issuer.expire()
    issuer.may_answer.clear()
    doomed = await launch(issuer.url)
    await eventually(lambda: issuer.rotations, "the rotation")
    await doomed.kill()
    issuer.may_answer.set()
    assert desktop.record == before

    copy = await launch(issuer.url)
    greeting = asyncio.create_task(copy.greet())
    await desktop.visit(await desktop.tab())
    await greeting
    await copy.until_admitted()
    assert await copy.call() == "1"
    assert (len(desktop.tabs), issuer.sign_ins) == (1, 2)


async def test_a_copy_that_is_closed_during_a_rotation_saves_it(desktop, issuer, launch, signed_in):
    before = desktop.record
    issuer.expire()
    issuer.may_answer.clear()
    copy = await launch(issuer.url)
    await eventually(lambda: issuer.rotations, "the rotation")
    copy.process.stdin.close()
    await asyncio.wait([ending := asyncio.create_task(copy.process.wait())], timeout=0.5)
    issuer.may_answer.set()
    assert await ending == 0
    assert desktop.record["tokens"]["refresh_token"] != before["tokens"]["refresh_token"]


async def test_a_slow_person_finishes_in_the_tab_of_a_copy_that_was_killed(desktop, issuer, launch):
    first = await launch(issuer.url)
    link = await desktop.tab()
    await first.kill()

    copy = await launch(issuer.url)
    assert (await copy.greet())["result"]["capabilities"]["tools"] == {"listChanged": True}
    assert await copy.tools() == ["eragate_sign_in"]
    assert (await copy.ask("prompts/list"))["result"] == {"prompts": []}
    assert link in await copy.call("eragate_sign_in")
    forged = URL(URL(link).query["redirect_uri"]).with_query(state="other", code="x")
    assert "no sign-in that is still open" in await desktop.visit(forged)

    assert "You are signed in" in await desktop.visit(link)
    await copy.until_admitted()
    assert await copy.call() == "1"
    assert "is signed in" in await copy.call("eragate_sign_in")
    assert (len(desktop.tabs), issuer.sign_ins) == (1, 1)


async def test_a_refused_sign_in_opens_no_second_tab_and_says_how_to_renew(
    desktop, issuer, launch, signed_in
):
    copy = await launch(issuer.url)
    await copy.greet()
    issuer.revoke_all()
    issuer.denies = True
    calling = asyncio.create_task(copy.call())
    assert "access_denied" in await desktop.visit(await desktop.tab())
    await calling
    await eventually(lambda: desktop.record["failure"], "the failure")
    text = await copy.call()
    assert "access_denied" in text and f"eragate login {issuer.url}" in text
    assert (len(desktop.tabs), issuer.calls) == (1, 0)


async def test_a_token_given_by_flag_wins_and_its_variable_is_filled_in(desktop, issuer, launch, signed_in):
    flag = ("--header", "Authorization:${AUTH}")
    wrong = await launch(issuer.url, *flag, AUTH="Bearer wrong")
    right = await launch(issuer.url, *flag, AUTH=f"Bearer {desktop.record['tokens']['access_token']}")
    assert "HTTP 401" in (await wrong.greet())["error"]["message"]
    await right.greet()
    assert await right.call() == "1"
    assert (desktop.tabs, issuer.rotations) == ([], 0)


async def test_without_the_extra_the_client_is_told_what_to_install(issuer, launch, tmp_path):
    (tmp_path / "mcp.py").write_text("raise ImportError")
    copy = await launch(issuer.url, PYTHONPATH=str(tmp_path))
    assert "'eragate[login] @ git+URL'" in (await copy.greet())["error"]["message"]


async def test_a_token_past_its_time_is_refreshed_with_no_401(desktop, issuer, launch, signed_in):
    record, (file,) = desktop.record, desktop.sign_ins.glob("*.json")
    record["tokens"] |= {"issued_at": 1, "expires_at": 2}
    file.write_text(json.dumps(record))
    copy = await launch(issuer.url)
    await copy.greet()
    assert (await copy.call(), issuer.rotations, desktop.tabs) == ("1", 1, [])
