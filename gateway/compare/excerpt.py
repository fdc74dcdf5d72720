"""Differences cut down to what a person should look at: the changes in two values, and each kind once."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gateway.compare import paths
from gateway.compare.changes import TextChange, changes, is_word, shared_start, tokens
from gateway.compare.diff import Difference, Kind
from gateway.protocol.jsonrpc import encode
from gateway.telemetry.caption import json_preview, printable

_CONTEXT = 36
"""The unchanged characters that are shown on each side of a change."""
_CHARACTERS_A_CHANGE = 40
"""An excerpt shows one change for each so many characters of its limit."""


class ExcerptPiece(NamedTuple):
    """A printable part of a value, marked if the other value has something else there."""

    text: str
    marked: bool = False


Excerpt = list[ExcerptPiece]


def excerpts(difference: Difference, limit: int) -> tuple[Excerpt, Excerpt]:
    """A's value and B's. A text over `limit` keeps what surrounds each change; others keep their start."""
    a, b = difference.a, difference.b
    if isinstance(a, str) and isinstance(b, str):
        old, new = tokens(a), tokens(b)
        found = _joined(changes(old, new) or [_all_the_rest(old, new)], old)
        return _marked(old, [it.old for it in found], limit), _marked(new, [it.new for it in found], limit)
    return (
        [ExcerptPiece("(absent)" if difference.kind == "added" else json_preview(a, limit))],
        [ExcerptPiece("(absent)" if difference.kind == "missing" else json_preview(b, limit))],
    )


def _all_the_rest(old: Sequence[str], new: Sequence[str]) -> TextChange:
    start = shared_start(old, new)
    return TextChange(slice(start, len(old)), slice(start, len(new)))


def _joined(found: Sequence[TextChange], old: Sequence[str]) -> list[TextChange]:
    """Changes with no word between them read as one."""
    joined = [found[0]]
    for change in found[1:]:
        last = joined[-1]
        if any(map(is_word, old[last.old.stop : change.old.start])):
            joined.append(change)
        else:
            joined[-1] = TextChange(
                slice(last.old.start, change.old.stop), slice(last.new.start, change.new.stop)
            )
    return joined


def _marked(words: Sequence[str], places: Sequence[slice], limit: int) -> Excerpt:
    fits = sum(map(len, words)) <= limit
    shown = places if fits else places[: limit // _CHARACTERS_A_CHANGE]
    context, changed = (limit, limit) if fits else (_CONTEXT, limit // len(shown))
    pieces, position = [ExcerptPiece('"')], 0
    for place in shown:
        steady = "".join(words[position : place.start])
        pieces.append(ExcerptPiece(_shortened(steady, context if position else 0, context)))
        pieces.append(ExcerptPiece(_shortened("".join(words[place]), changed, 0), marked=True))
        position = place.stop
    hidden = len(places) - len(shown)
    rest = words[position : places[len(shown)].start] if hidden else words[position:]
    ending = _shortened("".join(rest), context, 0)
    return [*pieces, ExcerptPiece(f'{ending}" and {hidden} more' if hidden else f'{ending}"')]


def _shortened(text: str, head: int, tail: int) -> str:
    if len(text) > head + tail + 1:
        text = f"{text[:head]}…{text[len(text) - tail :]}"
    escaped = encode(text).decode()[1:-1]
    return printable(escaped, len(escaped))


class DifferenceGroup(NamedTuple):
    """A difference, and the other listed tools that have the very same one."""

    first: Difference
    other_tools: list[str]


def grouped(differences: Iterable[Difference]) -> list[DifferenceGroup]:
    """The groups: the breaking ones first, and among them those at a place where the fewest tools differ."""
    groups: dict[tuple[tuple[paths.Pattern, Kind], bytes], DifferenceGroup] = {}
    times = Counter[tuple[paths.Pattern, Kind]]()
    for it in differences:
        path, tool = paths.parse(it.path), ""
        if len(path) > 2 and path[0] == "tools":
            path, tool = ("tools", "*", *path[2:]), str(path[1])
        place = path, it.kind
        times[place] += 1
        group = groups.setdefault((place, encode([it.a, it.b, it.reason])), DifferenceGroup(it, []))
        if group.first is not it:
            group.other_tools.append(tool)
    return [
        groups[key] for key in sorted(groups, key=lambda key: (not groups[key].first.breaking, times[key[0]]))
    ]
