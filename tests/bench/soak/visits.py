"""Who comes to the soak's gateway: each kind of client, its mount, and how often it takes each step."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tests.bench.clients import LegacyClient, ModernClient
from tests.bench.soak import mishaps, parked
from tests.bench.workloads import elicitation, small, tools_list


class Visit(NamedTuple):
    title: str
    weight: int
    mount: str
    client: Callable
    steps: dict[Callable, int]


CALLS = {small: 10, elicitation: 4, tools_list: 1}
RELAYED = CALLS | {mishaps.abandon_prompt: 1}
TRANSLATED = RELAYED | {
    mishaps.cancel_call: 1,
    mishaps.cancel_prompt: 1,
    mishaps.drop_and_resume: 1,
    mishaps.drop_own_stream: 1,
}
ROUNDS = CALLS | {mishaps.abandon_round: 1}
LINK = {small: 4, parked.answer_on_page: 2, parked.abandon_question: 1}
CHAT = {small: 4, parked.answer_in_chat: 2, parked.abandon_question: 1}

formless_legacy = partial(LegacyClient, capabilities={})
formless_modern = partial(ModernClient, capabilities={})

VISITS = (
    Visit("Translated, on HTTP", 20, "modern", LegacyClient, TRANSLATED),
    Visit("Translated, on stdio", 4, "modern-child", LegacyClient, TRANSLATED),
    Visit("Modern, on HTTP", 2, "modern", ModernClient, ROUNDS),
    Visit("Relayed, on HTTP", 4, "legacy", LegacyClient, RELAYED),
    Visit("Relayed, on stdio", 1, "legacy-child", LegacyClient, RELAYED),
    Visit("Lifted, on HTTP", 4, "legacy", ModernClient, ROUNDS),
    Visit("Lifted, on stdio", 1, "legacy-child", ModernClient, ROUNDS),
    Visit("Legacy, asked by link", 2, "link", formless_legacy, LINK),
    Visit("Modern, asked by link", 1, "link", formless_modern, LINK),
    Visit("Legacy, asked in chat", 2, "chat", formless_legacy, CHAT),
    Visit("Modern, asked in chat", 1, "chat", formless_modern, CHAT),
)
