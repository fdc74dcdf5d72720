import json
import socket
import sys
from itertools import count

import pytest

from tests.support.peers import ROOT
from tests.support.processes import ERAGATE, run
from tests.support.scripted import ScriptedServer, tool

EMPTY = {
    "prompts/list": {"prompts": []},
    "resources/list": {"resources": []},
    "resources/templates/list": {"resourceTemplates": []},
}

MODERN_ONLY = {"initialize": lambda exchange: exchange.error(-32022, "Unsupported version", status=400)}


def compare(*arguments, env=None):
    return run(ERAGATE, "compare", "--repeats", 6, *arguments, env={"COLUMNS": "120", **(env or {})})


def titles(side):
    return [arrow["caption"]["title"] for arrow in side["sequence"]]


async def test_with_no_arguments_both_eras_delete_the_same_note_from_fresh_data(tmp_path):
    status, output, errors = await compare("--json", tmp_path / "r.json", "--html", tmp_path / "r.html")
    assert (status, [line for line in errors.splitlines() if " runs done, now: " not in line]) == (0, [])
    assert "Same behaviour in 12 steps" in output
    assert "Same behaviour in 12 steps" in (tmp_path / "r.html").read_text(encoding="utf-8")
    report = json.loads((tmp_path / "r.json").read_text(encoding="utf-8"))
    [deletion] = [step for step in report["steps"] if step["name"] == "delete note-14"]
    call = "tools/call notes_delete"
    assert titles(deletion["a"]) == [call, "roots/list", "roots", "elicitation/create", "accept", "result"]
    assert titles(deletion["b"]) == [call, "input_required", call, "result"]
    assert (deletion["a"]["exchanges"], deletion["b"]["exchanges"]) == (3, 2)
    for arm in "ab":
        assert deletion[arm]["sequence"][-1]["caption"]["details"] == ["Deleted note-14."]
        assert len(deletion[arm]["latency"]["samples_ms"]) == 1
    assert titles(report["cold_start"]["a"])[0] == "initialize"
    assert titles(report["cold_start"]["b"]) == ["tools/list", "result"]


async def test_a_call_costs_one_round_trip_in_both_arms_and_a_handshake_two_more(tmp_path):
    (file := tmp_path / "s.toml").write_text('lists = false\n[[steps]]\nresource = "notes://note-1"\n')
    report = json.loads((await compare("--scenario", file, "--rtt", 50, "--repeats", 12, "--json", "-"))[1])

    def round_trips(cost):
        """A busy machine only adds time, so the quickest run shows the delay. A timer can be 1 ms early."""
        return [min(cost[arm]["latency"]["samples_ms"]) // 49 for arm in "ab"]

    assert round_trips(report["steps"][0]) == [1, 1]
    # Both connect and list. Only A sends initialize, and says that it is initialized.
    assert round_trips(report["cold_start"]) == [4, 2]
    assert (
        report["route"] == "Both arms were reached directly, over HTTP, with 50 ms added to each round trip."
    )


async def test_the_bundled_study_opens_with_its_answer_and_tries_each_mishap():
    status, output, errors = await compare("--trials", "--rtt", 5, "--repeats", 2, "--json", "-")
    report = json.loads(output)
    assert (status, errors.index("Gains") < errors.index("Trial") < errors.index("p50")) == (0, True)
    finished, again = ("finished", 1), "finished after starting again"
    results = {
        arm: [(it[arm]["outcome"], it[arm]["first_rounds"]) for it in report["trials"]]
        for arm in ("a", "b", "a_with_store")
    }
    assert results["a"] == [(again, 1), (again, 2), finished, ("failed", 0)]
    assert results["b"] == results["a_with_store"] == [finished] * 4
    assert [it["rests_on"] for it in report["answer"]["gains"]].count("trials") == 3


async def test_a_trial_takes_no_step_that_may_write_and_says_what_it_lacks(tmp_path):
    (file := tmp_path / "s.toml").write_text('lists = false\n[[steps]]\ntool = "pay"\n')
    async with ScriptedServer(answers=EMPTY | {"tools/call": {"content": []}}) as server:
        options = "--scenario", file, "--trials", "--b-replica", server.url, "--json", "-"
        trials = json.loads((await compare(server.url, server.url, *options))[1])["trials"]
    assert len(server.received("tools/call")) == 2
    assert {it[arm]["outcome"] for it in trials for arm in "ab"} == {"not run"}
    assert "only what it has started" in trials[0]["a"]["reason"]
    assert ("--a-replica" in trials[3]["a"]["reason"], "repeatable" in trials[3]["b"]["reason"]) == (
        True,
        True,
    )


async def test_the_example_scenario_runs():
    status, output, _ = await compare("--scenario", ROOT / "config/scenario.toml")
    assert status == 0
    assert "Same behaviour in 8 steps" in output
    assert "same error" not in output


async def test_a_written_scenario_runs_as_it_is_and_is_never_overwritten(tmp_path):
    file = tmp_path / "start.toml"
    assert (await compare("--write-scenario", file))[0] == 0
    written = file.read_bytes()
    _, output, _ = await compare("--scenario", file, "--json", "-")
    report = json.loads(output)
    assert (report["tools_called"], report["steps_switched_off"]) == (["notes_search", "notes_workspaces"], 3)
    status, _, errors = await compare("--write-scenario", file)
    assert (status, "replaces no file" in errors, file.read_bytes()) == (2, True, written)


async def test_a_version_without_elicitation_cannot_delete_and_nothing_else_differs():
    status, output, _ = await compare("--a-version", "2024-11-05", "--json", "-")
    different = {step["name"] for step in json.loads(output)["steps"] if step["differences"]}
    assert (status, different) == (1, {"delete, declined", "delete note-14", "search afterwards"})


async def test_each_arm_gets_its_own_credentials_and_the_reports_get_none(tmp_path):
    async with ScriptedServer([tool("t")], answers=EMPTY) as a, ScriptedServer(answers=EMPTY) as b:
        options = "--a-token-env", "OLD", "--b-token-env", "NEW", "--b-header-env", "x-api-key: KEY"
        secrets = {"OLD": "Bearer secret-1", "NEW": "secret-2", "KEY": "secret-3"}
        status, output, errors = await compare(
            a.url + "?key=secret-4", b.url, *options, "--json", "-", env=secrets
        )
        assert (status, "$.tools.t" in errors, "secret" in output + errors) == (1, True, False)
        assert {(it.headers["Authorization"], it.headers.get("X-Api-Key")) for it in a.exchanges} == {
            ("Bearer secret-1", None)
        }
        assert {(it.headers["Authorization"], it.headers["X-Api-Key"]) for it in b.exchanges} == {
            ("Bearer secret-2", "secret-3")
        }
        assert (await compare(a.url, b.url, "--ignore", "$.tools.t"))[0] == 0


async def test_credentials_pass_through_the_gateway_to_an_upstream():
    async with ScriptedServer(answers=EMPTY | MODERN_ONLY) as server:
        options = "--token-env", "TOKEN", "--a-header-env", "X-Key:KEY", "--b-header-env", "X-Key:KEY"
        status, output, _ = await compare("--upstream", server.url, *options, env={"TOKEN": "t", "KEY": "k"})
    assert (status, "Both arms were reached through eragate" in output) == (0, True)
    assert {(it.headers["Authorization"], it.headers["X-Key"]) for it in server.exchanges} == {
        ("Bearer t", "k")
    }


async def test_a_name_that_the_console_cannot_encode_is_escaped():
    async with ScriptedServer([tool("caf\u00e9")], answers=EMPTY) as a, ScriptedServer(answers=EMPTY) as b:
        status, output, _ = await compare(a.url, b.url, env={"PYTHONIOENCODING": "ascii"})
    assert (status, r'$.tools["caf\xe9"]' in output, "Different" in output) == (1, True, True)


async def test_a_server_that_is_down_is_status_2():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/mcp"
        status, output, errors = await compare("--upstream", url)
    assert (status, output) == (2, "")
    assert errors.startswith(f"eragate: Arm B ({url}), connecting: ")


async def test_a_command_is_named_by_what_it_runs_and_without_its_secret():
    command = f"'{sys.executable}' -m no_such_shop --key s3cret"
    status, _, errors = await compare("--a-command", command, "--b-command", command)
    assert (status, "s3cret" in errors) == (2, False)
    assert f"Arm B ({sys.executable} -m no_such_shop ..., on stdio)" in errors


async def test_a_version_that_the_server_lacks_is_status_2():
    async with ScriptedServer(answers=MODERN_ONLY) as server:
        status, _, errors = await compare(server.url, server.url, "--a-version", "2025-06-18")
    assert (status, "Arm A" in errors, "refused initialize: Unsupported version" in errors) == (2, True, True)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["only-one"], "Give two URLs"),
        (["--upstream", "localhost:9000"], "not an http(s) URL"),
        (["--html", "no/such/report.html"], "there is no folder"),
        (["--write-scenario", "-", "--json", "-"], "compares nothing"),
        (["--save", "-"], "takes one server"),
        (["absent.json", "absent.json"], "Cannot read absent.json"),
        (["README.md", "README.md", "--max-slower", "5"], "A saved file has no times"),
        (["absent.json", "absent.json", "--json", "absent.json"], "would be replaced"),
        (["--token-env", "ERAGATE_TEST_UNSET"], "ERAGATE_TEST_UNSET"),
    ],
)
async def test_a_mistake_in_the_command_is_status_2(arguments, complaint):
    status, _, errors = await compare(*arguments)
    assert (status, complaint in errors, "Traceback" in errors) == (2, True, False)


async def test_a_clock_in_a_cacheable_result_is_noise_through_the_gateway_too():
    ticks = count()

    def read(exchange):
        contents = [{"uri": "clock://now", "text": f"Tick {next(ticks)}"}]
        exchange.result(contents=contents, ttlMs=60_000, cacheScope="public")

    listed = {"resources": [{"uri": "clock://now", "name": "now"}]}
    answers = EMPTY | MODERN_ONLY | {"resources/list": listed, "resources/read": read}
    async with ScriptedServer(answers=answers) as server:
        status, output, _ = await compare("--upstream", server.url)
    assert (status, "1 noisy field" in output) == (0, True), output


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ('root_argument = "workspaceUri"', 'root_argument = "WorkspaceUri"', "has no 'WorkspaceUri'"),
        ("lists = true", "lists =\xa0true", "column 8). That line holds a no-break space"),
    ],
)
async def test_a_slip_in_a_scenario_is_named_and_is_no_difference(tmp_path, right, wrong, complaint):
    example = (ROOT / "config/scenario.toml").read_text(encoding="utf-8")
    (tmp_path / "s.toml").write_text(example.replace(right, wrong), encoding="utf-8")
    status, _, errors = await compare("--scenario", tmp_path / "s.toml")
    assert (status, complaint in errors) == (2, True), errors
