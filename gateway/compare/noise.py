"""Which differences say nothing new: those where A does not agree with itself, and echoes of others."""

import re
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gateway.compare.changes import TIMESTAMP, changes, is_word, tokens
from gateway.compare.diff import Difference
from gateway.protocol.jsonrpc import encode, load

_RANDOM_UUID = re.compile(r"[0-9a-f]{8}-?[0-9a-f]{4}-?[47][0-9a-f]{3}-?[89ab][0-9a-f]{3}-?[0-9a-f]{12}", re.I)
_TIMESTAMP = re.compile(TIMESTAMP)
_BASE64 = re.compile(r"(?=.*[a-z])(?=.*[A-Z])[\w+/=-]{16,}", re.ASCII)
_DAY_SECONDS = 24 * 3600
_PER_SECOND = (1, 10**3, 10**6, 10**9)
VARIES = "<varies"
_PLACEHOLDER = re.compile(rf"{VARIES}(?:, with ([^\w]+?))?>")
_IN_IDS = "-_+/.:"
_STRUCTURED = "$.structuredContent"
_IN_CONTENT = re.compile(r"\$\.content(\[\d+\])(?:\.text(.*))?", re.DOTALL)


def is_noise(difference: Difference, controls: Sequence[Sequence[Difference]]) -> bool:
    """Whether A's own runs vary here. `controls` holds how each further run of A differs from B's run."""
    if not controls:
        return difference.kind == "value" and _is_fresh(difference.a, difference.b)
    values = [difference.a]
    for control in controls:
        again = next((it for it in control if it.path == difference.path), None)
        if again is not None:
            values.append(again.a)
        elif not any(it.kind == "outcome" for it in control):
            return True
    if difference.kind != "value" or all(value == difference.a for value in values):
        return False
    if not isinstance(difference.b, str):
        return True
    return _differs_only_where_varied([it for it in values if isinstance(it, str)], difference.b)


class _VariedStretch(Struct):
    """Tokens of A's first text that its other runs changed, and the punctuation that was seen there."""

    start: int
    stop: int
    punctuation: set[str]


def _differs_only_where_varied(controls: list[str], candidate: str) -> bool:
    """A clock or an id in a text must not hide a change in the rest of that text."""
    first, *others = map(tokens, controls)
    words = tokens(candidate)
    found = changes(first, words)
    stretches = iter(_varied(first, others))
    stretch = next(stretches, None)
    for old, new in found or ():
        while stretch and stretch.stop < old.stop:
            stretch = next(stretches, None)
        if not stretch or old.start < stretch.start or not _punctuation(words[new]) <= stretch.punctuation:
            return False
    return found is not None and _keeps_steady_words(first, others, words)


def _keeps_steady_words(first: list[str], others: list[list[str]], candidate: list[str]) -> bool:
    """A long, repetitive text aligns only coarsely, so words that A always has equally often are counted."""
    counts, kept = [Counter(other) for other in others], Counter(candidate)
    return all(
        kept[word] >= count
        for word, count in Counter(filter(is_word, first)).items()
        if all(other[word] == count for other in counts)
    )


def _varied(first: list[str], others: list[list[str]]) -> list[_VariedStretch]:
    """Where A's runs vary, in order. Stretches with no word between them join, as ids hold punctuation."""
    found = [
        _VariedStretch(old.start, old.stop, _punctuation(other[new]))
        for other in others
        for old, new in changes(first, other) or ()
    ]
    stretches: list[_VariedStretch] = []
    for stretch in sorted(found, key=lambda it: it.start):
        if stretches and not any(map(is_word, first[stretches[-1].stop : stretch.start])):
            stretches[-1].stop = max(stretches[-1].stop, stretch.stop)
            stretches[-1].punctuation |= stretch.punctuation
        else:
            stretches.append(stretch)
    for stretch in stretches:
        own = first[stretch.start : stretch.stop]
        # A few samples of an id or a number need not show all the punctuation that it can hold.
        stretch.punctuation |= _punctuation(own) | set("-_+/" if _BASE64.fullmatch("".join(own)) else "-_")
    return stretches


def _punctuation(words: Sequence[str]) -> set[str]:
    return {word for word in words if not is_word(word)}


def _is_fresh(a: object, b: object) -> bool:
    """A step that runs once has no second control: only random UUIDs and the present time are excused."""
    if isinstance(a, str) and isinstance(b, str):
        return masked(a) == masked(b)
    return any(is_present_time(a, [unit]) and is_present_time(b, [unit]) for unit in _PER_SECOND)


def is_present_time(value: object, units: Iterable[int] = _PER_SECOND) -> bool:
    return isinstance(value, int | Decimal) and any(_is_now(value, unit) for unit in units)


def _is_now(moment: int | Decimal, per_second: int = 1) -> bool:
    now = int(time.time())
    return (now - _DAY_SECONDS) * per_second < moment < (now + _DAY_SECONDS) * per_second


def masked(text: str) -> str:
    """The text with a fixed word for each random UUID, and for each time within a day of now."""

    def mask(match: re.Match[str]) -> str:
        try:
            return "<now>" if _is_now(int(datetime.fromisoformat(match[0]).timestamp())) else match[0]
        except ValueError:
            return match[0]

    return _TIMESTAMP.sub(mask, _RANDOM_UUID.sub("<uuid>", text))


def template_of(samples: list[str], ran_once: bool) -> str:
    """The first text, with a placeholder wherever the others differ, and for the present time."""
    first, *others = map(tokens, samples)
    stretches = _varied(first, others)
    if any(changes(first, other) is None for other in others):
        return samples[0]
    for at, word in enumerate(first):
        is_fresh = masked(word) in (("<now>", "<uuid>") if ran_once else ("<now>",))
        if is_fresh and not any(it.start <= at < it.stop for it in stretches):
            stretches.append(_VariedStretch(at, at + 1, set()))
    for it in sorted(stretches, key=lambda it: it.start, reverse=True):
        seen = it.punctuation | set(re.findall(r"\W", "".join(first[it.start : it.stop])))
        unusual = "".join(sorted(seen - set(_IN_IDS), key=lambda mark: (mark != ">", mark)))
        first[it.start : it.stop] = [f"{VARIES}, with {unusual}>" if unusual else f"{VARIES}>"]
    return "".join(first)


def fits_template(template: str, text: str) -> bool:
    """A placeholder stands for letters, digits, the punctuation of ids and times, and any that it names."""
    parts = _PLACEHOLDER.split(template)
    pattern = (
        rf"[\w{re.escape(_IN_IDS + (part or ''))}]*" if at % 2 else re.escape(part)
        for at, part in enumerate(parts)
    )
    return bool(re.fullmatch("".join(pattern), text))


def without_echoes(found: Sequence[Difference]) -> list[Difference]:
    """A tool often repeats its structured content as text (server/tools). Such a difference is `also_at`."""
    kept = {it.path: it for it in found}
    structured = {path: it for path, it in kept.items() if path.startswith(_STRUCTURED)}
    by_spelling = {(_spelt(it.a), _spelt(it.b)): path for path, it in structured.items()}
    for echo in found if structured else ():
        if place := _IN_CONTENT.fullmatch(echo.path):
            for path in _copied(echo, place[1], place[2], structured) or _quoted(echo, by_spelling):
                kept[path] = replace(kept[path], also_at=(*kept[path].also_at, echo.path))
                kept.pop(echo.path, None)
    return list(kept.values())


def _copied(
    echo: Difference, index: str, inner: str | None, structured: Mapping[str, Difference]
) -> list[str]:
    """The path of the value that the text holds as JSON. SDKs wrap a list in `result`, a block an item."""
    for parent in ("", ".result", f".result{index}", index):
        source = structured.get(f"{_STRUCTURED}{parent}{inner or ''}")
        if source and source.kind == echo.kind and _says(echo.a, source.a) and _says(echo.b, source.b):
            return [source.path]
    return []


def _says(written: Any, value: Any) -> bool:
    match written:
        case _ if written == value:
            return True
        case {"type": "text", "text": text}:
            return _says(text, value)
        case str():
            try:
                return bool(load(written.encode()) == value)
            except ValueError:
                return False
    return False


def _quoted(echo: Difference, by_spelling: Mapping[tuple[str, str], str]) -> list[str]:
    """The paths of the values that a sentence quotes, if nothing else in the sentence differs."""
    if not (isinstance(echo.a, str) and isinstance(echo.b, str)):
        return []
    old, new = tokens(masked(echo.a)), tokens(masked(echo.b))
    pairs = {("".join(old[it.old]), "".join(new[it.new])) for it in changes(old, new) or ()}
    return sorted(by_spelling[pair] for pair in pairs) if pairs <= by_spelling.keys() else []


def _spelt(value: object) -> str:
    return value if isinstance(value, str) else encode(value).decode()
