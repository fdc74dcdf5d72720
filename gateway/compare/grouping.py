"""Differences that recur from tool to tool, gathered so that they cannot crowd out a rare one."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from gateway.compare import paths
from gateway.compare.diff import Difference, Kind
from gateway.protocol.jsonrpc import encode


class DifferenceGroup(NamedTuple):
    """A difference, and the other listed tools that have the very same one."""

    first: Difference
    other_tools: list[str]


def grouped(differences: Iterable[Difference]) -> list[DifferenceGroup]:
    """The groups, beginning with those at a place where the fewest tools differ."""
    groups: dict[tuple[tuple[paths.Pattern, Kind], bytes], DifferenceGroup] = {}
    times = Counter[tuple[paths.Pattern, Kind]]()
    for it in differences:
        path, tool = paths.parse(it.path), ""
        if len(path) > 2 and path[0] == "tools":
            path, tool = ("tools", "*", *path[2:]), str(path[1])
        place = path, it.kind
        times[place] += 1
        group = groups.setdefault((place, encode([it.a, it.b])), DifferenceGroup(it, []))
        if group.first is not it:
            group.other_tools.append(tool)
    return [groups[key] for key in sorted(groups, key=lambda key: times[key[0]])]
