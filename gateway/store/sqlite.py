"""A store in a SQLite file, which the processes of one machine can share."""

import asyncio
import sqlite3
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from gateway.settings.models import CannotRun
from gateway.store.base import (
    CANDIDATES,
    SESSION,
    CurrentLimits,
    Holdings,
    Scarce,
    Spare,
    Stored,
    StoreError,
    Write,
    full,
)
from gateway.store.shared import (
    BATCH,
    FEED_SECONDS,
    FeedEntry,
    SharedStore,
    StoreRefused,
    clamp,
    decode,
    encode,
)

POLL_SECONDS = 0.02
SWEEP_SECONDS = 1
SWEEP_ROWS = 500
ROW_BYTES = 200
"""Roughly what a record's row and indexes take, so that small records count too."""
PROBE_BYTES = 1 << 16

_DISCARD = "DELETE FROM records WHERE session = ? AND name = ? AND NOT is_open"

T = TypeVar("T")
Database = sqlite3.Connection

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


class _SqlOperation(NamedTuple):
    """One step of a batch, which runs as one transaction."""

    work: Callable[[Database], Any]
    """`work` may raise `StoreError` only before its real writes, since the batch is committed anyway."""
    writes: bool


class SqliteStore(SharedStore[_SqlOperation]):
    """The `Store` in a SQLite file. Operations run on one thread, and another polls the feed."""

    def __init__(self, path: Path, limits: CurrentLimits, has_other_workers: bool = False) -> None:
        super().__init__(limits)
        self._has_other_workers = has_other_workers
        self._path = path
        self._thread = ThreadPoolExecutor(1, "store")
        self._db: Database | None = None
        self._poll_thread = ThreadPoolExecutor(1, "store-feed")
        self._poll_db: Database | None = None
        self._behind = False
        self._closing = threading.Event()
        self._next_sweep = 0.0
        self._last_failure = 0
        """SQLite's code for the last failure, until a trial write succeeds."""

    async def load(self, session: str, name: str, after: int | None = None) -> Stored | None:
        def work(db: Database) -> Stored | None:
            row = db.execute(
                "SELECT id, revision, value FROM records WHERE session = ? AND name = ? AND expires > ?",
                (encode(session), encode(name), time.time()),
            ).fetchone()
            if row is None:
                return None
            if after is None:
                return Stored(row[1], row[2])
            query = "SELECT number, data FROM events WHERE record = ? AND number > ? ORDER BY number"
            return Stored(row[1], row[2], db.execute(query, (row[0], clamp(after))).fetchall())

        return await self._read(work)

    async def _save(self, write: Write) -> bool:
        key = encode(write.session), encode(write.name)
        revision, events = write.revision, tuple(write.events)

        def work(db: Database) -> bool:
            now = time.time()
            db.execute("DELETE FROM records WHERE session = ? AND name = ? AND expires <= ?", (*key, now))
            query = "SELECT id, revision, length(value) FROM records WHERE session = ? AND name = ?"
            record, current, size = db.execute(query, key).fetchone() or (0, 0, 0)
            if current != revision:
                return False
            growth = write.size - size
            self._check_room(db, write, growth)
            fields = (revision + 1, now + write.seconds, write.is_open, write.value)
            if revision:
                query = "UPDATE records SET revision = ?, expires = ?, is_open = ?, value = ? WHERE id = ?"
                db.execute(query, (*fields, record))
                self._publish(db, write.session, False, key[1])
            else:
                query = "INSERT INTO records VALUES (NULL, ?, ?, ?, ?, ?, ?)"
                record = db.execute(query, (*key, *fields)).lastrowid or 0
            if events:
                db.executemany("INSERT INTO events VALUES (?, ?, ?)", [(record, *event) for event in events])
                growth -= _trim(db, record, events[-1][0] - self._limits().replay_events)
            _note_holding(db, record, write, growth)
            return True

        is_saved = await self._write(work)
        if is_saved and revision and write.name == SESSION:
            await self._wait_for_other_workers()
        return is_saved

    async def touch(self, session: str, seconds: float) -> bool:
        def work(db: Database) -> bool:
            query = "SELECT id FROM records WHERE session = ? AND name = x'' AND expires > ?"
            now = time.time()
            if row := db.execute(query, (encode(session), now)).fetchone():
                db.execute("UPDATE records SET expires = ? WHERE id = ?", (now + seconds, *row))
                db.execute("UPDATE holdings SET spare_since = ? WHERE record = ?", (now, *row))
            return row is not None

        return await self._write(work)

    async def open_calls(self, session: str) -> list[str]:
        def work(db: Database) -> list[str]:
            query = "SELECT name FROM records WHERE session = ? AND is_open AND expires > ?"
            return [decode(name) for (name,) in db.execute(query, (encode(session), time.time()))]

        return await self._read(work)

    async def drop(self, session: str) -> None:
        def work(db: Database) -> None:
            db.execute("DELETE FROM records WHERE session = ? AND (is_open OR name = x'')", [encode(session)])
            self._publish(db, session, False, encode(SESSION))

        await self._write(work)
        await self._wait_for_other_workers()

    async def signal(self, session: str, note: bytes) -> None:
        await self._write(lambda db: self._publish(db, session, True, note))

    async def _wait_for_other_workers(self) -> None:
        """The client's next request may go to another worker, which learns of a change only by polling."""
        if self._has_other_workers:
            await asyncio.sleep(2 * POLL_SECONDS)

    def _check_room(self, db: Database, write: Write, growth: int) -> None:
        limits = self._limits()
        is_new_session = write.name == SESSION and not write.revision
        if is_new_session and _total(db, "sessions") >= write.most(limits.sessions):
            raise full("sessions", limits)
        if growth > 0 and _total(db, "store_bytes") + growth > write.most(limits.store_bytes):
            raise full("store_bytes", limits)

    async def _holdings(self, scarce: Scarce, caller: str) -> Holdings:
        def work(db: Database) -> Holdings:
            own = db.execute(f"SELECT {scarce} FROM callers WHERE caller = ?", [encode(caller)]).fetchone()
            largest = db.execute(f"SELECT caller FROM callers ORDER BY {scarce} DESC LIMIT 1").fetchone()
            limit, total = getattr(self._limits(), scarce), _total(db, scarce)
            return Holdings(limit, total, own[0] if own else 0, decode(largest[0]) if largest else "")

        return await self._read(work)

    async def _oldest(self, caller: str, sessions: bool) -> list[Spare]:
        def work(db: Database) -> list[Spare]:
            query = """SELECT session, name, bytes FROM holdings JOIN records ON id = record
                WHERE caller = ? AND is_session = ? AND spare_since IS NOT NULL
                ORDER BY spare_since LIMIT ?"""
            rows = db.execute(query, (encode(caller), sessions, CANDIDATES))
            return [Spare(decode(session), decode(name), size) for session, name, size in rows]

        return await self._read(work)

    async def _discard(self, calls: list[Spare]) -> None:
        keys = [(encode(call.session), encode(call.name)) for call in calls]
        await self._write(lambda db: db.executemany(_DISCARD, keys).rowcount)

    def _publish(self, db: Database, session: str, is_signal: bool, detail: bytes) -> None:
        row = (time.time() + FEED_SECONDS, self._origin, encode(session), is_signal, detail)
        db.execute("INSERT INTO changes VALUES (NULL, ?, ?, ?, ?, ?)", row)

    async def _next_changes(self) -> list[FeedEntry]:
        if time.monotonic() >= self._next_sweep and not await self._write(_sweep):
            self._next_sweep = time.monotonic() + SWEEP_SECONDS
        return await self._in_thread(self._poll_thread, self._poll)

    def _poll(self) -> list[FeedEntry]:
        """Wait for feed entries in a thread, so that an idle store never wakes the event loop."""
        assert self._poll_db
        query = """SELECT number, origin, session, is_signal, iif(origin = ?, x'', detail)
            FROM changes WHERE number > ? ORDER BY number LIMIT ?"""
        while not self._closing.wait(0 if self._behind else POLL_SECONDS):
            rows = self._poll_db.execute(query, (self._origin, self._last_entry, BATCH)).fetchall()
            self._behind = len(rows) == BATCH
            if rows or time.monotonic() >= self._next_sweep:
                return [FeedEntry(*row) for row in rows]
        return []

    async def _connect(self) -> None:
        def work() -> None:
            self._db = self._db or open_database(self._path, self._limits().store_seconds)
            if self._poll_db is None:
                self._last_entry = _number(self._db, "SELECT coalesce(max(seq), 0) FROM sqlite_sequence")
                self._poll_db = sqlite3.connect(self._path, check_same_thread=False)
            self._db.execute("PRAGMA shrink_memory")  # A cached page would hide a repair.
            self._transact([_SqlOperation(_sweep, writes=True)])
            if self._last_failure:
                self._transact([_SqlOperation(_probe, writes=True)])

        if self._last_failure == sqlite3.SQLITE_CORRUPT:
            await self._in_thread(self._poll_thread, self._check_pages)
        await self._in_thread(self._thread, work)
        self._last_failure = 0

    def _check_pages(self) -> None:
        """A trial write may well miss a damaged page."""
        with closing(sqlite3.connect(self._path)) as db:
            if db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise StoreRefused("The store failed: its file is damaged")

    async def _disconnect(self) -> None:
        self._closing.set()
        await self._in_thread(self._poll_thread, lambda: _close(self._poll_db))
        await self._in_thread(self._thread, lambda: _close(self._db))

    async def _read(self, work: Callable[[Database], T]) -> T:
        return cast(T, await self._run(_SqlOperation(work, writes=False)))

    async def _write(self, work: Callable[[Database], T]) -> T:
        return cast(T, await self._run(_SqlOperation(work, writes=True)))

    async def _execute(self, operations: list[_SqlOperation]) -> list[Any]:
        return await self._in_thread(self._thread, lambda: self._transact(operations))

    async def _in_thread(self, thread: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(thread, work)
        except sqlite3.Error as problem:
            if is_locked(problem):
                raise self._too_slow() from None
            self._last_failure = getattr(problem, "sqlite_errorcode", 0) & 0xFF
            raise StoreRefused(f"The store failed: {problem}") from None

    def _transact(self, operations: list[_SqlOperation]) -> list[Any]:
        assert self._db
        results = []
        with self._db as db:
            db.execute("BEGIN IMMEDIATE" if any(operation.writes for operation in operations) else "BEGIN")
            for operation in operations:
                try:
                    results.append(operation.work(db))
                except StoreError as refusal:
                    results.append(refusal.with_traceback(None))  # It would hold `results`, in a cycle.
        return results


def _sweep(db: Database) -> bool:
    """Deletes some of what has expired. True if more may be left."""
    query = "DELETE FROM {0} WHERE rowid IN (SELECT rowid FROM {0} WHERE expires <= ? LIMIT ?)"
    limits = (time.time(), SWEEP_ROWS)
    return SWEEP_ROWS in [db.execute(query.format(t), limits).rowcount for t in ("records", "changes")]


def _probe(db: Database) -> None:
    """Write a record that has already expired, to see whether the disk takes it."""
    db.execute("REPLACE INTO records VALUES (NULL, x'', 'probe', 1, 0, 0, zeroblob(?))", [PROBE_BYTES])


def _trim(db: Database, record: int, newest_gone: int) -> int:
    """Delete a record's events up to that number, and give their bytes."""
    if newest_gone <= 0:
        return 0
    rows = "FROM events WHERE record = ? AND number <= ?"
    size = int(db.execute(f"SELECT total(length(data)) {rows}", (record, newest_gone)).fetchone()[0])
    db.execute(f"DELETE {rows}", (record, newest_gone))
    return size


def _note_holding(db: Database, record: int, write: Write, growth: int) -> None:
    is_session = write.name == SESSION
    spare_since = time.time() if is_session or write.is_replay else None
    query = "UPDATE holdings SET bytes = max(bytes + ?, ?), spare_since = ? WHERE record = ?"
    if not db.execute(query, (growth, ROW_BYTES, spare_since, record)).rowcount and write.caller:
        row = record, encode(write.caller), is_session, write.size + ROW_BYTES, spare_since
        db.execute("INSERT INTO holdings VALUES (?, ?, ?, ?, ?)", row)


def _total(db: Database, scarce: Scarce) -> int:
    if scarce == "sessions":
        return _number(db, "SELECT sessions FROM totals")
    pages = _number(db, "PRAGMA page_count") - _number(db, "PRAGMA freelist_count")
    return pages * _number(db, "PRAGMA page_size")


def _number(db: Database, query: str) -> int:
    return int(db.execute(query).fetchone()[0])


def _close(db: Database | None) -> None:
    if db:
        db.close()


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
