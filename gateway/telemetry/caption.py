"""A message or a value in a few words, for people."""

from typing import Any

from msgspec import Struct

from gateway.protocol.envelope import LIST_KEYS
from gateway.protocol.jsonrpc import Fields, Message, encode, load
from gateway.settings.documents import as_table

_LINE = 300
_LINES = 8


class Caption(Struct):
    """A message summed up for a person: a title and a few lines."""

    title: str
    details: list[str]


def printable(text: str, limit: int = _LINE) -> str:
    """A server's text, unable to move a terminal's cursor or turn the line around."""
    shown = "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text[:limit])
    return shown + "…" * (len(text) > limit)


def json_preview(value: object, limit: int = _LINE) -> str:
    return printable(encode(value).decode(), limit)


def opened(source: Fields | None) -> dict[str, Any]:
    return {name: load(value) for name, value in (source or {}).items()}


def caption(message: Message) -> Caption:
    if message.error:
        title, details = f"error {message.error.code}", [message.error.message]
    elif message.method:
        title, details = _request(message.method, opened(message.params))
    else:
        title, details = _result(opened(message.result))
    more = [f"and {len(details) - _LINES} more"] if len(details) > _LINES else []
    return Caption(printable(title), [printable(line) for line in details[:_LINES]] + more)


def _request(method: str, params: dict[str, Any]) -> tuple[str, list[str]]:
    match params:
        case {"protocolVersion": version, "capabilities": {**capabilities}}:
            return method, [str(version), ", ".join(map(str, capabilities))]
        case {"requestedSchema": {"properties": {**fields}}, "message": str(question)}:
            return method, [question, *(_form_field(str(name), field) for name, field in fields.items())]
        case {"name": subject} | {"uri": subject}:
            details = _assignments(params.get("arguments"))
            if isinstance(answers := params.get("inputResponses"), dict):
                details += [f"inputResponses: {', '.join(answers)}"]
            return f"{method} {subject}", details + _state(params)
    return method, _assignments({key: value for key, value in params.items() if key != "_meta"})


def _result(result: dict[str, Any]) -> tuple[str, list[str]]:
    match result:
        case {"resultType": "input_required", "inputRequests": {**asked}}:
            entries = [
                f"{key}: {entry.get('method')}" for key, entry in asked.items() if isinstance(entry, dict)
            ]
            return "input_required", entries + _state(result)
        case {"resultType": "input_required"}:
            return "input_required", _state(result)
        case {"action": str(action)}:
            return action, _assignments(result.get("content"))
        case {"roots": [*roots]}:
            return "roots", [str(root.get("uri")) for root in roots if isinstance(root, dict)]
        case {"supportedVersions": [*versions]}:
            return "result", [", ".join(map(str, versions))]
        case {"protocolVersion": version, "serverInfo": {"name": name}}:
            return "result", [f"{version}, from {name}"]
        case {"content": [*blocks]} | {"contents": [*blocks]}:
            texts = [str(it.get("text", it.get("type", "blob"))) for it in blocks if isinstance(it, dict)]
            lines = [line for text in texts for line in text.splitlines()]
            return "result (isError)" if result.get("isError") else "result", lines
    lists = [key for key in (*LIST_KEYS.values(), "messages") if isinstance(result.get(key), list)]
    return "result", [f"{key}: {len(result[key])}" for key in lists]


def _assignments(values: object) -> list[str]:
    return [f"{name} = {json_preview(value)}" for name, value in as_table(values).items()]


def _form_field(name: str, field: object) -> str:
    match field:
        case {"enum": [*choices]}:
            return f"{name}: {' | '.join(map(str, choices))}"
        case {"type": kind}:
            return f"{name}: {kind}"
    return name


def _state(source: dict[str, Any]) -> list[str]:
    """Whoever holds a `requestState` can finish the call, so only its length is shown."""
    state = source.get("requestState")
    return [f"requestState: {len(state)} characters"] if isinstance(state, str) else []
