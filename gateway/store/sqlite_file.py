"""The SQLite store's file: its format, and who may read it."""

import sqlite3
import time
from contextlib import suppress
from pathlib import Path

from gateway.settings.models import CannotRun

APPLICATION_ID = int.from_bytes(b"ERAs")
FORMAT = 1

_SCHEMA = (
    """CREATE TABLE records (
        id INTEGER PRIMARY KEY, session BLOB NOT NULL, name BLOB NOT NULL, revision INTEGER NOT NULL,
        expires REAL NOT NULL, is_open INTEGER NOT NULL, value BLOB NOT NULL, UNIQUE (session, name))""",
    "CREATE INDEX records_by_expiry ON records (expires)",
    "CREATE INDEX open_records ON records (session) WHERE is_open",
    """CREATE TABLE events (
        record INTEGER NOT NULL REFERENCES records ON DELETE CASCADE, number INTEGER NOT NULL,
        data BLOB NOT NULL, PRIMARY KEY (record, number))""",
    """CREATE TABLE changes (
        number INTEGER PRIMARY KEY AUTOINCREMENT, expires REAL NOT NULL, origin BLOB NOT NULL,
        session BLOB NOT NULL, is_signal INTEGER NOT NULL, detail BLOB NOT NULL)""",
    "CREATE INDEX changes_by_expiry ON changes (expires)",
    # `totals` keeps the number of sessions, since COUNT(*) would read every one.
    "CREATE TABLE totals (sessions INTEGER NOT NULL)",
    "INSERT INTO totals VALUES (0)",
    """CREATE TRIGGER session_added AFTER INSERT ON records WHEN new.name = x''
        BEGIN UPDATE totals SET sessions = sessions + 1; END""",
    """CREATE TRIGGER session_removed AFTER DELETE ON records WHEN old.name = x''
        BEGIN UPDATE totals SET sessions = sessions - 1; END""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)

# Who holds what. Release 8571593 adds no hints, but its deletions take them away through the foreign key.
_HINTS = (
    """CREATE TABLE IF NOT EXISTS holdings (
        record INTEGER PRIMARY KEY REFERENCES records ON DELETE CASCADE, caller BLOB NOT NULL,
        is_session INTEGER NOT NULL, bytes INTEGER NOT NULL, spare_since REAL)""",
    """CREATE INDEX IF NOT EXISTS spare_holdings ON holdings (caller, is_session, spare_since)
        WHERE spare_since IS NOT NULL""",
    """CREATE TABLE IF NOT EXISTS callers (
        caller BLOB PRIMARY KEY, sessions INTEGER NOT NULL, store_bytes INTEGER NOT NULL) WITHOUT ROWID""",
    "CREATE INDEX IF NOT EXISTS callers_by_sessions ON callers (sessions)",
    "CREATE INDEX IF NOT EXISTS callers_by_bytes ON callers (store_bytes)",
    # Only release b2d91ab reads this count, and it may share the file.
    "CREATE TABLE IF NOT EXISTS caller_count AS SELECT 0 AS callers",
    """CREATE TRIGGER IF NOT EXISTS holding_added AFTER INSERT ON holdings BEGIN
        INSERT INTO callers VALUES (new.caller, new.is_session, new.bytes) ON CONFLICT (caller) DO UPDATE
        SET sessions = sessions + new.is_session, store_bytes = store_bytes + new.bytes; END""",
    """CREATE TRIGGER IF NOT EXISTS holding_resized AFTER UPDATE OF bytes ON holdings BEGIN
        UPDATE callers SET store_bytes = store_bytes + new.bytes - old.bytes
        WHERE caller = new.caller; END""",
    """CREATE TRIGGER IF NOT EXISTS holding_removed AFTER DELETE ON holdings BEGIN
        UPDATE callers SET sessions = sessions - old.is_session, store_bytes = store_bytes - old.bytes
        WHERE caller = old.caller;
        DELETE FROM callers WHERE caller = old.caller AND store_bytes <= 0; END""",
    """CREATE TRIGGER IF NOT EXISTS caller_added AFTER INSERT ON callers
        BEGIN UPDATE caller_count SET callers = callers + 1; END""",
    """CREATE TRIGGER IF NOT EXISTS caller_removed AFTER DELETE ON callers
        BEGIN UPDATE caller_count SET callers = callers - 1; END""",
)


def open_database(path: Path, lock_seconds: float) -> sqlite3.Connection:
    """A blocking call. Raises `CannotRun`, or `sqlite3.OperationalError` if the file stays locked."""
    deadline = time.monotonic() + lock_seconds
    while True:
        try:
            return _open(path, lock_seconds)
        except OSError as problem:
            raise CannotRun(f"Cannot use {path} as the store: {problem.strerror}") from None
        except sqlite3.Error as problem:
            if not is_locked(problem):
                raise CannotRun(f"Cannot use {path} as the store: {problem}") from None
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)  # SQLite's timeout does not cover the switch to WAL, which workers race for.


def is_locked(problem: sqlite3.Error) -> bool:
    return getattr(problem, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


def _open(path: Path, lock_seconds: float) -> sqlite3.Connection:
    with suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)
    db = sqlite3.connect(path, timeout=lock_seconds, isolation_level=None)
    try:
        _is_new(db, path)  # Refuses another program's file before anything in it changes.
        for suffix in ("", "-wal", "-shm"):  # Side files made later take the main file's mode.
            with suppress(FileNotFoundError):
                Path(f"{path.resolve()}{suffix}").chmod(0o600)
        db.execute("PRAGMA journal_mode = WAL")
        # Commits must outlive a power cut: if a call's claim were undone, the tool could run twice.
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA foreign_keys = ON")
        with db:
            db.execute("BEGIN IMMEDIATE")
            for statement in (*_SCHEMA, *_HINTS) if _is_new(db, path) else _HINTS:
                db.execute(statement)
    except BaseException:
        db.close()
        raise
    return db


def _is_new(db: sqlite3.Connection, path: Path) -> bool:
    application, version, objects = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if not (application or version or objects):
        return True
    if application != APPLICATION_ID:
        raise CannotRun(f"{path} is a database, but not a session store; give the store a file of its own")
    if version != FORMAT:
        raise CannotRun(
            f"{path} has store format {version}, and this eragate reads format {FORMAT}; "
            "upgrade eragate or give the store another file"
        )
    return False
