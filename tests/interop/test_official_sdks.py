"""The official clients and servers, as they are published, with a real gateway process between them."""

import json
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import mcp
import pytest

from tests.interop.conformance import fixture_server
from tests.support.peers import node, npm_modules, sdk1_python
from tests.support.processes import ERAGATE, eragate, run, server_process

PEERS = Path(__file__).with_name("peers")
SDK2_SERVER = (sys.executable, str(PEERS / "sdk2_server.py"))
WORKSPACE = "file:///work/notes"
DELETE_NOTE_14 = {"note_id": "note-14", "confirm": True}

every_client = pytest.mark.parametrize(
    ("language", "transport"),
    [
        ("python", "streamable-http"),
        ("python", "sse"),
        ("python", "websocket"),
        ("python", "stdio"),
        pytest.param("typescript", "streamable-http", marks=pytest.mark.slow),
        pytest.param("typescript", "stdio", marks=pytest.mark.slow),
    ],
)


@asynccontextmanager
async def gateway_target(transport, upstream):
    """The URL or command at which a client of that transport finds a gateway."""
    if transport == "stdio":
        yield [ERAGATE, "stdio", *upstream]
    elif transport == "websocket":
        async with eragate("serve", "--listen-ws", "127.0.0.1:0", *upstream) as gateway:
            yield gateway.ws_url
    else:
        async with eragate("serve", *upstream) as gateway:
            yield gateway.url.replace("/mcp", "/sse") if transport == "sse" else gateway.url


async def use_gateway(language, transport, upstream, calls, answer):
    """What a 1.x client sees when it makes these calls, accepting every form with `answer`."""
    if language == "python":
        client, env = (sdk1_python(), PEERS / "sdk1_client.py"), {}
    else:
        client, env = (node(), PEERS / "sdk1_client.mjs"), {"NODE_PATH": str(npm_modules())}
    async with gateway_target(transport, upstream) as target:
        plan = {"transport": transport, "target": target, "calls": calls, "answer": answer}
        status, output, errors = await run(
            *client, env=env, input=json.dumps({**plan, "roots": [WORKSPACE]}).encode()
        )
    assert status == 0, errors
    return json.loads(output)


def methods(seen):
    return [question["method"] for question in seen["asked"]]


def words(result):
    assert not result.get("isError"), result
    return result["content"][0]["text"]


@every_client
async def test_an_old_client_deletes_a_note_answering_roots_and_a_form_live(language, transport):
    calls = [("notes_delete", {"title": "TPS report"}), ("notes_search", {"query": "TPS report"})]
    seen = await use_gateway(language, transport, (), calls, DELETE_NOTE_14)

    [definition] = [tool for tool in seen["tools"] if tool["name"] == "notes_delete"]
    assert definition["inputSchema"]["required"] == ["title"]
    assert methods(seen)[:2] == ["roots/list", "elicitation/create"]
    choices = seen["asked"][1]["params"]["requestedSchema"]["properties"]["note_id"]
    assert sorted(choices["enum"]) == ["note-14", "note-3", "note-7"]
    deleted, left = map(words, seen["results"])
    assert "note-14" in deleted
    assert "note-14" not in left and "note-3" in left and "note-7" in left


@every_client
async def test_an_old_client_answers_every_kind_of_question_and_hears_progress(language, transport):
    calls = [
        ("test_input_required_result_multiple_inputs", {}),
        ("test_tool_with_progress", {}),
        ("locate", {"region": "Zürich"}),
        ("test_tool_with_task", {}),
    ]
    async with fixture_server() as server:
        seen = await use_gateway(language, transport, ("--upstream", server.url), calls, {"name": "Ada"})

    questions, _, mirrored, task = map(words, seen["results"])
    answers = json.loads(questions.removeprefix("state-ok "))
    assert answers["user_name"] == {"action": "accept", "content": {"name": "Ada"}}
    assert answers["client_roots"] == {"roots": [{"uri": WORKSPACE}]}
    assert answers["greeting"]["content"]["text"] == "Sampled"
    assert seen["progress"][:4] == [0, 50, 100, 0.001]  # The last is the first news of the task.
    assert mirrored == "In Zürich"
    assert json.loads(task) == {"user_name": answers["user_name"]}


async def greet_through(upstream):
    calls = [("greet", {"greeting": "Hello"})]
    seen = await use_gateway("python", "streamable-http", upstream, calls, {"name": "Ada"})
    assert seen["version"] == "2025-11-25"
    assert methods(seen) == ["elicitation/create"]
    assert seen["results"][0]["structuredContent"] == {"result": "Hello, Ada, from 2026-07-28"}


async def test_an_old_client_answers_the_form_of_an_sdk_2_server_over_http():
    async with server_process(*SDK2_SERVER, "http") as server:
        await greet_through(("--upstream", server.url))


async def test_an_old_client_answers_the_form_of_an_sdk_2_server_run_as_a_child():
    await greet_through(("--", *SDK2_SERVER, "stdio"))


def accepting(content):
    async def elicit(context, params):
        return mcp.types.ElicitResult(action="accept", content=content)

    return elicit


async def test_the_sdk_2_client_stays_modern_and_deletes_a_note():
    async with (
        eragate("serve") as gateway,
        mcp.Client(gateway.url, elicitation_callback=accepting(DELETE_NOTE_14)) as client,
    ):
        assert client.protocol_version == "2026-07-28"
        deleted = await client.call_tool("notes_delete", {"workspaceUri": WORKSPACE, "title": "TPS report"})
        left = await client.call_tool("notes_search", {"workspaceUri": WORKSPACE, "query": "TPS report"})
    assert not deleted.is_error and "note-14" in deleted.content[0].text
    assert "note-14" not in left.content[0].text and "note-7" in left.content[0].text


async def test_the_sdk_2_client_reaches_an_sdk_2_child_through_the_modern_endpoint():
    async with (
        eragate("serve", "--", *SDK2_SERVER, "stdio") as gateway,
        mcp.Client(gateway.url, elicitation_callback=accepting({"name": "Ada"})) as client,
    ):
        assert client.protocol_version == "2026-07-28"
        result = await client.call_tool("greet", {"greeting": "Hello"})
    assert result.structured_content == {"result": "Hello, Ada, from 2026-07-28"}


async def test_the_sdk_2_client_hears_of_changes_on_a_listen_stream():
    watched = "test://watched-resource"
    async with (
        fixture_server() as server,
        eragate("serve", "--upstream", server.url) as gateway,
        mcp.Client(gateway.url) as client,
        client.listen(resource_subscriptions=[watched]) as changes,
    ):
        await client.call_tool("touch_watched_resource")
        assert (await anext(aiter(changes))).uri == watched
