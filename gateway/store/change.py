"""Changing a record that other processes may change at the same time."""

from collections.abc import Callable

import msgspec

from gateway.store.base import Record, Store, read_record


async def change(
    store: Store,
    session: str,
    name: str,
    kind: type[Record],
    edit: Callable[[Record | None], Record | None],
    seconds: Callable[[Record], float],
    caller: Callable[[Record], str] = lambda _: "",
) -> Record | None:
    """Save what `edit` makes of the record, or of None if there is none, and return that.

    `edit` runs again whenever another process saved first. If it gives None, nothing is saved.
    `seconds` and `caller` give the new record's lifetime, and whose share it counts towards.
    """
    while True:
        stored = await store.load(session, name)
        if (record := edit(read_record(stored, kind) if stored else None)) is None:
            return None
        revision, value = stored.revision if stored else 0, msgspec.json.encode(record)
        if await store.save(session, name, revision, value, seconds(record), caller=caller(record)):
            return record
