"""LEGACY: the `_meta` envelope that stands for a session on each stateless request."""

from adapters.legacy.sessions.session import Session
from gateway.protocol.envelope import (
    CLIENT_CAPABILITIES,
    LOG_LEVEL,
    RESERVED_PREFIX,
    TASKS_EXTENSION,
    envelope,
)
from gateway.protocol.jsonrpc import Fields, load, raw
from gateway.protocol.rounds import CAPABILITY_OF


def envelope_of(session: Session, can_ask: bool = True) -> Fields:
    """The envelope for the session's requests. All its calls share the result, so never change it."""
    if session.envelope is None:
        record = session.record
        session.envelope = envelope(record.capabilities, record.client_info)
        if record.log_level:
            session.envelope[LOG_LEVEL] = raw(record.log_level)
    if can_ask:
        return session.envelope
    declared = load(session.record.capabilities)
    masked = {name: value for name, value in declared.items() if name not in CAPABILITY_OF.values()}
    return {**session.envelope, CLIENT_CAPABILITIES: raw(masked)}


def own_meta(session: Session, meta: Fields) -> Fields:
    """A client's `_meta` without the reserved keys, but for those of an extension that is relayed."""
    if not any(key.startswith(RESERVED_PREFIX) for key in meta):
        return meta
    extensions = load(session.record.capabilities).get("extensions", {}).keys() - {TASKS_EXTENSION}
    prefixes = tuple(f"{name}/" for name in extensions)
    return {
        key: value
        for key, value in meta.items()
        if not key.startswith(RESERVED_PREFIX) or f"{key}/".startswith(prefixes)
    }
