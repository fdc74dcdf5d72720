"""Checks against the official schemas, which are read from ../shared/schemas/VERSION.json.

Without that folder the checks pass, and the test goes on. In CI they fail.
"""

import json
import os
from functools import cache

from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for

from tests.support.peers import ROOT

SCHEMAS = ROOT.parent / "shared/schemas"
CHECKS_SCHEMAS = SCHEMAS.exists() or bool(os.environ.get("CI"))

_RESULTS = {
    "initialize": "InitializeResult",
    "server/discover": "DiscoverResult",
    "tools/list": "ListToolsResult",
    "tools/call": "CallToolResult",
    "prompts/list": "ListPromptsResult",
    "prompts/get": "GetPromptResult",
    "resources/list": "ListResourcesResult",
    "resources/templates/list": "ListResourceTemplatesResult",
    "resources/read": "ReadResourceResult",
    "completion/complete": "CompleteResult",
    "subscriptions/listen": "SubscriptionsListenResult",
    "roots/list": "ListRootsResult",
    "elicitation/create": "ElicitResult",
    "sampling/createMessage": "CreateMessageResult",
}


def validate(version, definition, value):
    """Fail unless `value` (plain JSON data) is a `definition` of that protocol version."""
    if not CHECKS_SCHEMAS:
        return
    problem = best_match(_validator(version, definition).iter_errors(value))
    assert problem is None, f"Not a {version} {definition}: {problem.json_path}: {problem.message}\n{value}"


def validate_message(version, sender, message, answers=None):
    """Check a whole message from the "Client" or "Server". `answers` is the method that a result answers."""
    if "error" in message and "id" not in message:
        # Only the schemas from 2025-11-25 on describe the answer to an unreadable message.
        version = max(version, "2025-11-25")
    validate(version, "JSONRPCMessage", message)
    if "method" in message:
        # Tasks are an extension of 2026-07-28, outside its schema.
        if not message["method"].startswith("tasks/"):
            validate(version, sender + ("Request" if "id" in message else "Notification"), message)
    elif "result" in message:
        by_type = {"input_required": "InputRequiredResult", "task": "Result"}
        definition = by_type.get(message["result"].get("resultType")) or _RESULTS.get(answers, "Result")
        validate(version, definition, message["result"])


@cache
def _validator(version, definition):
    schema = json.loads((SCHEMAS / f"{version}.json").read_bytes())
    section = "$defs" if "$defs" in schema else "definitions"
    return validator_for(schema)({**schema, "$ref": f"#/{section}/{definition}"})
