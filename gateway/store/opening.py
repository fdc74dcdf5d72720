"""The store that the settings name. The SQLite and Redis code is imported only if it is used."""

from importlib.util import find_spec
from pathlib import Path

from gateway.settings.models import CannotRun, Settings, missing_extra, read_secret
from gateway.store.base import CurrentLimits, Store
from gateway.store.memory import MemoryStore


def open_store(settings: Settings, limits: CurrentLimits) -> Store:
    if settings.store is None:
        return MemoryStore(limits)
    if "://" not in settings.store:
        from gateway.store.sqlite import SqliteStore

        return SqliteStore(Path(settings.store).expanduser().absolute(), limits, settings.workers > 1)
    if find_spec("redis") is None:
        raise CannotRun(missing_extra("A Redis store", "redis"))
    from gateway.store.redis import RedisStore

    return RedisStore(settings.store.strip(), read_secret(settings.store_password_env), limits)
