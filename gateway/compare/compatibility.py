"""What a difference means to a client that was written for A: it is compatible, or breaking."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from gateway.compare.documents import INDEXED_BY, SCHEMAS, Object, member, objects
from gateway.compare.paths import Path
from gateway.compare.schemas import DEFINITIONS, LOST, PROSE, UNDECIDED, why_not_within


class Effect(NamedTuple):
    breaking: bool
    reason: str


_PROSE = Effect(False, "only prose has changed")
_ADDED = Effect(False, "something is added")
_BY_KIND = {
    "missing": Effect(True, LOST),
    "type": Effect(True, "the type has changed"),
    "outcome": Effect(True, "the call ends in another way"),
}
_CHANGED = Effect(True, "a value has changed")
_PROMISES = {"readOnlyHint": True, "destructiveHint": False, "idempotentHint": True, "openWorldHint": False}
"""For each hint, the value that a client may rely on. The default is the other (server/tools)."""
_SHOWN = frozenset({"title", "description", "icons"})
_OPTIONAL = frozenset({"outputSchema", "annotations", "mimeType", "size", "_meta"})
"""What a listed item can gain without asking anything of a client."""
_BY_NAME = ("properties", *DEFINITIONS)


def effects(kinds: Mapping[Path, str], a: Object, b: Object) -> dict[Path, Effect]:
    """The effect of each difference between two documents, given its path and its kind."""
    found, in_schemas = {}, defaultdict[Path, list[Path]](list)
    for path, kind in kinds.items():
        if len(path) < 2 or path[0] not in INDEXED_BY or not isinstance(path[1], str):
            found[path] = _in_answer(path, kind)
        elif len(path) > 3 and path[2] in SCHEMAS and not _is_prose(path):
            in_schemas[path[:3]].append(path)
        else:
            found[path] = _in_item(path, kind, _item(a, path), _item(b, path))
    for place, paths in in_schemas.items():
        old, new = (member(_item(document, place), str(place[2])) for document in (a, b))
        found |= _in_schema({path: kinds[path] for path in paths}, old, new, place[2] == "outputSchema")
    return found


def _in_answer(path: Path, kind: str) -> Effect:
    match path:
        case ("error", "message") | ("description",) | ("questions", "elicitation/create", _, "message"):
            return _PROSE
        case ("questions", *_) if _is_prose(path):
            return _PROSE
        case ("questions", *_):
            return (
                Effect(True, "something is newly asked") if kind == "added" else _BY_KIND.get(kind, _CHANGED)
            )
        case (*_, str()) if kind == "added":
            return Effect(False, "an output field is added")
    return _BY_KIND.get(kind, _CHANGED)


def _in_item(path: Path, kind: str, old: Object, new: Object) -> Effect:
    """A difference in a listed tool, prompt, resource or template."""
    match path[2:]:
        case (key, *_) if key in _SHOWN or _is_prose(path):
            return _PROSE
        case ("annotations" | "arguments", *_, "title" | "description"):
            return _PROSE
        case ("annotations", *hint) if path[0] == "tools":
            lost = sorted((_promises(old) - _promises(new)).intersection(hint or _PROMISES), reverse=True)
            return Effect(True, f"{lost[0]} is lost") if lost else Effect(False, "no hint promises less")
        case ("arguments", name) | ("arguments", name, "required") if kind != "missing" or len(path) > 4:
            is_new = _requires(new, name) and not _requires(old, name)
            return Effect(is_new, "something is newly required" if is_new else "an argument is optional")
        case (*keys,) if kind == "added" and (not keys or keys[0] in _OPTIONAL):
            return _ADDED
    return _BY_KIND.get(kind, Effect(True, UNDECIDED) if kind == "added" else _CHANGED)


def _in_schema(kinds: Mapping[Path, str], old: Object, new: Object, is_output: bool) -> dict[Path, Effect]:
    """If the new schema breaks something, the blame goes to the parts that would do so by themselves."""

    def why_breaking(changed: Object) -> str | None:
        if not is_output:
            return why_not_within(old, changed, is_output)
        reason = why_not_within(changed, old, is_output)
        return reason if reason in (None, LOST, UNDECIDED) else "an output may have a value that it could not"

    whole = why_breaking(new)
    reasons = {path: whole and why_breaking(_with_part(old, new, path[3:])) for path in kinds}
    if not any(reasons.values()):
        reasons = dict.fromkeys(kinds, whole)
    harmless = Effect(False, "every output still fits" if is_output else "every input still fits")
    return {
        path: Effect(True, reason) if reason else _ADDED if _is_new_field(path, kinds[path]) else harmless
        for path, reason in reasons.items()
    }


def _with_part(old: Object, new: Object, path: Path) -> Object:
    """The old schema, with the new one's version of the field, definition or keyword that `path` is in."""
    changed = old | {key: member(new, key) | member(old, key) for key in DEFINITIONS}
    keyword, name = str(path[0]), str(path[1]) if len(path) > 1 else None
    if name is None or keyword not in (*_BY_NAME, "required"):
        return _with_member(changed, new, keyword)
    if keyword in _BY_NAME:
        changed[keyword] = _with_member(member(changed, keyword), member(new, keyword), name)
    if keyword == "required" or (keyword == "properties" and name not in member(old, keyword)):
        others = [it for it in _required(old) if it != name]
        changed["required"] = [*others, name] if name in _required(new) else others
    return changed


def _with_member(old: Object, new: Object, name: str) -> Object:
    return {key: it for key, it in old.items() if key != name} | ({name: new[name]} if name in new else {})


def _required(schema: Object) -> list[Any]:
    return names if isinstance(names := schema.get("required"), list) else []


def _is_new_field(path: Path, kind: str) -> bool:
    return kind == "added" and "properties" in path[-2:]


def _is_prose(path: Path) -> bool:
    """Whether the path ends in a schema's own words, and not in a field or a value of such a name."""
    inside = next((path[at + 1 :] for at, key in enumerate(path) if key in SCHEMAS), ())
    keys = iter(inside)
    for key in keys:
        if key in PROSE:
            return True
        if key in _BY_NAME:
            next(keys, None)
        elif key not in ("items", "additionalProperties", "anyOf", "oneOf", "allOf") and isinstance(key, str):
            return False
    return False


def _item(document: Object, path: Path) -> Object:
    key = str(path[0])
    return next((it for it in objects(document.get(key)) if it.get(INDEXED_BY[key]) == path[1]), {})


def _promises(tool: Object) -> set[str]:
    kept = {hint for hint, value in _PROMISES.items() if member(tool, "annotations").get(hint) is value}
    return kept | ({"destructiveHint", "idempotentHint"} if "readOnlyHint" in kept else set())


def _requires(prompt: Object, name: object) -> bool:
    return any(it.get("name") == name and it.get("required") for it in objects(prompt.get("arguments")))
