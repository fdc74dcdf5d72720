"""Steps as the TOML that `read_scenario` reads back."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import tomlkit

from gateway.compare.scenario import Step
from gateway.protocol.jsonrpc import encode
from gateway.telemetry.caption import printable

_COMMENT_CHARACTERS = 200


def step_text(step: Step, comments: Iterable[str] = ()) -> str:
    """One `[[steps]]` table under its comments. It can be appended to a scenario file."""
    members = step.model_dump(exclude_defaults=True)
    if step.arguments:
        members["arguments"] = _table_or_json(step.arguments)
    if step.answers:
        members["answers"] = [
            _inline(
                {"action": it.action}
                | ({} if it.content is None else {"content": _table_or_json(it.content)})
            )
            for it in step.answers
        ]
    lines = [f"# {printable(' '.join(comment.split()), _COMMENT_CHARACTERS)}" for comment in comments]
    lines += ["[[steps]]", *(f"{key} = {_inline(value).as_string()}" for key, value in members.items())]
    return "\n" + "\n".join(lines) + "\n"


def _table_or_json(values: dict[str, Any]) -> Any:
    """TOML has no null, and a float would lose digits. A scenario takes such values as a string of JSON."""
    try:
        return _inline(values)
    except ValueError:
        text = encode(values).decode()
        return tomlkit.string(text, literal=text.isprintable() and "'" not in text)


def _inline(value: Any) -> Any:
    match value:
        case tomlkit.items.Item():
            return value
        case dict():
            table = tomlkit.inline_table()
            table.update({key: _inline(member) for key, member in value.items()})
            return table
        case list() | tuple():
            array = tomlkit.array()
            array.extend(map(_inline, value))
            return array
        case Decimal() if str(value) == repr(float(value)):
            return tomlkit.item(float(value))
        case Decimal() | None:
            raise ValueError(f"TOML has no {value}")
    return tomlkit.item(value)
