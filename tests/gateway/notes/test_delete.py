import base64
import time

import pytest

from gateway.notes import NotesHandler, access
from tests.gateway.notes.clients import NOTES, PRIVATE, TOKENS, TPS, Direct, accept, ids, sql, text

SAMPLES = ["note-1", "note-3", "note-7", "note-14", "note-21"]


def refused(error, reason):
    return error["code"] == -32602 and reason in error["message"]


async def test_it_asks_first_and_deletes_the_confirmed_note(alice, db):
    asked = await alice.call("notes_delete", TPS)
    form = asked["inputRequests"]["delete_choice"]["params"]["requestedSchema"]
    assert form["properties"]["note_id"]["enum"] == ["note-3", "note-7", "note-14"]
    assert form["properties"]["note_id"]["enumNames"][2] == "A stray copy. (note-14)"
    assert form["required"] == ["note_id", "confirm"]
    assert ids(db) == SAMPLES
    assert text(await alice.answer_delete(asked["requestState"], accept())) == "Deleted note-14."
    assert ids(db) == ["note-1", "note-3", "note-7", "note-21"]


async def test_it_asks_even_for_a_single_match_and_ignores_an_answer_without_state(alice, db):
    arguments = {"workspaceUri": NOTES, "title": "Architecture decision"}
    result = await alice.call("notes_delete", arguments, inputResponses={"delete_choice": accept("note-1")})
    assert result["resultType"] == "input_required"
    assert ids(db) == SAMPLES


async def test_no_match_is_a_tool_error(alice):
    assert (await alice.call("notes_delete", TPS | {"title": "TPS%"}))["isError"]


@pytest.mark.parametrize(
    "answer", [{"action": "decline"}, accept() | {"action": "decline"}, accept(confirm=False)]
)
async def test_a_refusal_is_final(alice, db, answer):
    signed = await alice.ask_delete()
    result = await alice.answer_delete(signed, answer)
    assert result["resultType"] == "complete"
    assert result["structuredContent"] == {"deleted": None, "reason": "declined"}
    assert refused(await alice.answer_delete(signed, accept()), "already used")
    assert ids(db) == SAMPLES


async def test_cancelling_leaves_the_state_usable(alice, db):
    signed = await alice.ask_delete()
    result = await alice.answer_delete(signed, {"action": "cancel"})
    assert "Nothing was deleted" in text(result)
    assert result["structuredContent"] == {"deleted": None, "reason": "dismissed"}
    assert ids(db) == SAMPLES
    assert text(await alice.answer_delete(signed, accept())) == "Deleted note-14."


@pytest.mark.parametrize(
    "answer",
    [
        {"action": "accept"},
        {"action": "accept", "content": {"note_id": "note-14"}},
        {"action": "accept", "content": []},
        {"action": "yes"},
        "accept",
        accept(confirm="true"),
        accept(confirm=1),
        accept(14),
        accept("note-1"),
        accept("note-21"),
    ],
)
async def test_a_malformed_answer_changes_nothing_and_leaves_the_state_usable(alice, db, answer):
    signed = await alice.ask_delete()
    assert (await alice.answer_delete(signed, answer))["code"] == -32602
    assert ids(db) == SAMPLES
    assert text(await alice.answer_delete(signed, accept())) == "Deleted note-14."


async def test_a_retry_without_the_answer_is_asked_the_same_question(alice):
    asked = await alice.call("notes_delete", TPS)
    assert await alice.call("notes_delete", TPS, requestState=asked["requestState"]) == asked


async def test_state_works_once(alice):
    signed = await alice.ask_delete()
    await alice.answer_delete(signed, accept())
    assert refused(await alice.answer_delete(signed, accept("note-7")), "already used")


async def test_altered_state_is_refused(alice, db):
    payload, signature = (await alice.ask_delete()).split(".")
    widened = base64.urlsafe_b64encode(
        base64.urlsafe_b64decode(payload).replace(b"note-3", b"note-1")
    ).decode()
    for signed in (f"{widened}.{signature}", payload, f"{payload}.é", ""):
        assert refused(await alice.answer_delete(signed, accept("note-1")), "altered")
    assert ids(db) == SAMPLES


async def test_state_is_bound_to_its_principal_arguments_and_database(alice, bob, db):
    signed = await alice.ask_delete()
    assert refused(await bob.answer_delete(signed, accept()), "another principal")
    assert refused(await alice.answer_delete(signed, accept(), TPS | {"title": "Other"}), "other arguments")
    elsewhere = NotesHandler(tokens=TOKENS, workspaces={"alice": [NOTES]})
    assert refused(
        await Direct(elsewhere, TOKENS["alice"]).answer_delete(signed, accept()), "another database"
    )
    await elsewhere.close()
    assert ids(db) == SAMPLES


async def test_the_order_of_arguments_does_not_matter(alice):
    result = await alice.answer_delete(await alice.ask_delete(), accept(), dict(reversed(TPS.items())))
    assert text(result) == "Deleted note-14."


async def test_state_expires_and_expired_nonces_are_pruned(alice, db, monkeypatch):
    spent, unspent = await alice.ask_delete(), await alice.ask_delete()
    await alice.answer_delete(spent, {"action": "decline"})
    old = sql(db, "SELECT nonce FROM spent_nonces")
    later = time.time() + access.STATE_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    await alice.answer_delete(await alice.ask_delete(), {"action": "decline"})
    new = sql(db, "SELECT nonce FROM spent_nonces")
    assert len(new) == 1
    assert new != old
    for signed in (spent, unspent):
        assert refused(await alice.answer_delete(signed, accept()), "expired")


@pytest.mark.parametrize("change", [f"location = '{PRIVATE}/tps-2.md'", "title = 'Keep this'"])
async def test_a_note_changed_since_the_form_was_shown_is_kept(alice, db, change):
    signed = await alice.ask_delete()
    sql(db, f"UPDATE notes SET {change} WHERE id = 'note-14'")
    assert (await alice.answer_delete(signed, accept()))["isError"]
    assert ids(db) == SAMPLES


async def test_an_old_confirmation_cannot_delete_a_newer_note(alice, db):
    id = await alice.create("TPS report")
    first, second = await alice.ask_delete(), await alice.ask_delete()
    await alice.answer_delete(first, accept(id))
    newer = await alice.create("TPS report")
    assert (await alice.answer_delete(second, accept(id)))["isError"]
    assert newer in ids(db)


async def test_authorization_is_checked_again_at_the_retry(alice, db):
    signed = await alice.ask_delete()
    revoked = NotesHandler(db, tokens=TOKENS)
    assert "not authorized" in text(await Direct(revoked, TOKENS["alice"]).answer_delete(signed, accept()))
    await revoked.close()
    assert ids(db) == SAMPLES
