"""The id that the gateway gives each failure, which differs from run to run."""

import json
import re

KEY = "eragate/errorId"
_ENDING = re.compile(r" \(error id ([0-9a-f]{8})\)$")


def without_id(message):
    """A message, an error, a result or a text without its id, and otherwise as it was."""
    if isinstance(message, str):
        return _ENDING.sub("", message)
    if isinstance(message, list):
        return [without_id(each) for each in message]
    if not isinstance(message, dict):
        return message
    plain = dict(message)
    for name in plain.keys() & {"error", "message", "result"}:
        plain[name] = without_id(plain[name])
    if plain.get("isError") is True and isinstance(plain.get("content"), list):
        plain["content"] = [
            it | {"text": without_id(it["text"])} if "text" in it else it for it in plain["content"]
        ]
    for name in ("data", "_meta"):
        if isinstance(plain.get(name), dict) and KEY in plain[name]:
            plain[name] = {key: value for key, value in plain[name].items() if key != KEY}
            if not plain[name]:
                del plain[name]
    return plain


def id_in(message):
    """The one id that a client was given."""
    [id] = re.findall(rf'(?:\(error id |"{KEY}": ")([0-9a-f]{{8}})', json.dumps(message))
    return id
