"""The `_meta` envelope that every modern request carries (2026-07-28, basic/index)."""

from gateway.protocol.jsonrpc import Fields, Id, field, raw

MODERN_VERSION = "2026-07-28"
RAW_VERSION = raw(MODERN_VERSION)

RESERVED_PREFIX = "io.modelcontextprotocol/"
PROTOCOL_VERSION = RESERVED_PREFIX + "protocolVersion"
CLIENT_CAPABILITIES = RESERVED_PREFIX + "clientCapabilities"
CLIENT_INFO = RESERVED_PREFIX + "clientInfo"
SERVER_INFO = RESERVED_PREFIX + "serverInfo"
LOG_LEVEL = RESERVED_PREFIX + "logLevel"
SUBSCRIPTION_ID = RESERVED_PREFIX + "subscriptionId"
TASKS_EXTENSION = RESERVED_PREFIX + "tasks"
APPS_EXTENSION = RESERVED_PREFIX + "ui"
QUESTION_EXTENSIONS = ("*/elicitation*", "*/sampling*", "openai/form")
"""Extensions that change how a question is put. The gateway would pass on the question without their part."""
PROGRESS_TOKEN = "progressToken"
LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")
TRACE_KEYS = ("traceparent", "tracestate", "baggage")

LISTEN = "subscriptions/listen"
ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
UPDATED = "notifications/resources/updated"
LIST_CHANGES = {
    "toolsListChanged": "notifications/tools/list_changed",
    "promptsListChanged": "notifications/prompts/list_changed",
    "resourcesListChanged": "notifications/resources/list_changed",
}

MRTR_METHODS = frozenset({"tools/call", "prompts/get", "resources/read"})
MRTR_FIELDS = ("inputResponses", "requestState")
LIST_KEYS = {
    "tools/list": "tools",
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
}

COMPLETE = raw("complete")


def envelope(capabilities: object, client_info: object = None) -> Fields:
    meta = {PROTOCOL_VERSION: RAW_VERSION, CLIENT_CAPABILITIES: raw(capabilities)}
    if client_info is not None:
        meta[CLIENT_INFO] = raw(client_info)
    return meta


def split_meta(source: Fields | None) -> tuple[Fields, Fields]:
    """Params or a result without `_meta`, and that `_meta`. Both are new dictionaries."""
    rest = dict(source or ())
    meta = field(rest, "_meta", Fields) or {}
    rest.pop("_meta", None)
    return rest, meta


def with_meta(source: Fields, meta: Fields) -> Fields:
    return {**source, "_meta": raw(meta)} if meta else source


def of_subscription(source: Fields, id: Id) -> Fields:
    """Params or a result under the client's subscription id. The server knew an id of the gateway's."""
    rest, meta = split_meta(source)
    return with_meta(rest, {**meta, SUBSCRIPTION_ID: raw(id)})


def result_type(result: Fields) -> str:
    if result.get("resultType") == COMPLETE:
        return "complete"
    return field(result, "resultType", str) or "complete"
