import asyncio
import random
from uuid import uuid4

import pytest

from gateway.migration.shadow import COMPARED_BYTES, PLACES, Mismatch, Shadow, ShadowFindings, count_mismatch
from gateway.protocol.envelope import envelope
from gateway.protocol.errors import error
from gateway.protocol.jsonrpc import Response, fields
from gateway.settings import models as config
from gateway.upstream.seam import Caller, NotSent, Request


class Candidate:
    def __init__(self, answer=None):
        self.answer = answer
        self.requests = []

    async def send(self, request, notify):
        self.requests.append(request)
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer or await asyncio.Future()


def shadow_of(candidate, **settings):
    findings = ShadowFindings()
    settings = config.ShadowSettings(upstream="new", tools=("search",), **settings)
    return Shadow(settings, candidate, findings, lambda subject, difference: None), findings


async def no_obstacle():
    return None


def search():
    return Request("tools/call", fields(name="search"), envelope({}), Caller())


def texts(*each, **rest):
    return Response(fields(content=[{"type": "text", "text": text} for text in each], **rest))


def answering(*answers):
    """The legacy server when it is asked again. Its last answer repeats."""
    left = list(answers)

    async def ask_again():
        answer = left.pop(0) if len(left) > 1 else left[0]
        if isinstance(answer, Exception):
            raise answer
        return answer

    return ask_again


async def compared(control, answer, *again, **settings):
    candidate = Candidate(answer)
    shadow, findings = shadow_of(candidate, **settings)
    others = asyncio.all_tasks()
    shadow.mirror(search(), control, "2025-11-25", answering(*again or [control]), no_obstacle)
    await asyncio.gather(*asyncio.all_tasks() - others)
    assert [request.fresh for request in candidate.requests] == [True]
    assert findings.matched + findings.mismatched + sum(findings.skipped.values()) == 1
    return [(each.name, each.path, each.kind) for each in findings.mismatches.values()]


@pytest.mark.parametrize(
    ("method", "params", "picked"),
    [
        ("tools/list", {}, True),
        ("tools/list", {"cursor": None}, True),
        ("tools/list", {"cursor": "2"}, False),
        ("resources/read", {"uri": "note://1"}, True),
        ("prompts/get", {"name": "summary"}, True),
        ("tools/call", {"name": "search"}, True),
        ("tools/call", {"name": "search", "task": {}}, False),
        ("tools/call", {"name": "search_and_delete"}, False),
        ("tools/call", {"name": ["search"]}, False),
        ("resources/subscribe", {"uri": "note://1"}, False),
        ("vendor/erase", {"name": "search"}, False),
    ],
)
def test_only_reads_and_listed_tools_are_mirrored(method, params, picked):
    assert shadow_of(Candidate())[0].picks(method, fields(**params)) == picked


def test_only_the_set_share_is_mirrored():
    random.seed(6)
    shadow, _ = shadow_of(Candidate(), percent=5)
    assert 70 < sum(shadow.picks("tools/list", {}) for _ in range(2000)) < 130


async def test_what_the_versions_mandate_is_no_mismatch():
    assert await compared(texts('{"a": 1, "b": 2}'), texts('{"b":2,"a":1}', resultType="complete")) == []


async def test_a_difference_is_kept_by_path_and_may_be_ignored():
    control, answer = texts("a", "b"), texts("c", "d")
    assert await compared(control, answer) == [("search", "$.content[*].text", "value")]
    assert await compared(control, answer, ignore=("$.content[*].text",)) == []


async def test_what_differs_between_the_legacy_servers_own_answers_is_set_aside():
    assert await compared(texts("id=k1"), texts("id=k2"), texts("id=k3")) == []
    assert await compared(texts("took 3"), texts("took 1"), texts("took 3"), texts("took 4")) == []


async def test_noise_hides_no_change_beside_it():
    old, new, again = (texts(f'{{"id": {id}, "total": {total}}}') for id, total in ((1, 5), (2, 0), (3, 5)))
    assert await compared(old, new, again) == [("search", "$.content[*].text.total", "value")]


async def test_a_legacy_server_that_cannot_be_asked_again_excuses_only_uuids_and_the_time():
    assert await compared(texts(str(uuid4())), texts(str(uuid4())), NotSent("down")) == []
    assert await compared(texts("a"), texts("b"), NotSent("down")) == [
        ("search", "$.content[*].text", "value")
    ]


async def test_a_mistake_that_both_servers_refuse_in_their_own_words_is_no_mismatch():
    refusal = texts("query is required", isError=True)
    assert await compared(refusal, Response(error=error(-32602, "Invalid params"))) == []
    assert await compared(refusal, Response(error=error(-32603, "Crashed"))) == [("search", "$", "outcome")]


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        (Response(fields(resultType=7)), "malformed"),
        (texts("xx" * COMPARED_BYTES), "much larger"),
        (NotSent("down"), "no answer"),
        (None, "slower than shadow.seconds"),
    ],
)
async def test_a_candidate_that_gives_no_comparable_answer_is_a_mismatch(answer, kind):
    assert await compared(texts("a"), answer, seconds=0.01) == [("search", "$", kind)]


async def test_a_candidate_that_asks_for_input_is_left_unanswered():
    assert await compared(texts("a"), Response(fields(resultType="input_required", requestState="s"))) == []


async def test_a_stuck_candidate_or_a_huge_result_is_skipped_rather_than_queued():
    shadow, findings = shadow_of(Candidate(), in_flight=2)
    for control in [texts("x" * COMPARED_BYTES), *[texts("a")] * 5]:
        shadow.mirror(search(), control, "2025-11-25", answering(control), no_obstacle)
    shadow.stop()
    assert (list(findings.skipped.values()), findings.mismatched) == ([1, 3], 0)


def test_the_places_that_are_remembered_are_bounded():
    findings = ShadowFindings()
    for number in range(5 * PLACES):
        count_mismatch(findings.mismatches, Mismatch("tools/call", "search", f"$.key{number}", "added", 1))
    assert len(findings.mismatches) == PLACES + 1
    assert sum(each.count for each in findings.mismatches.values()) == 5 * PLACES
