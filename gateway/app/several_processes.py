"""What the settings must say before several processes may serve the same clients."""

import sys

from gateway.settings.models import CannotRun, Settings, naming_mount


def check_sharing(settings: Settings) -> None:
    """Raise `CannotRun` for settings under which workers, or replicas on Redis, would not act as one.

    One process may ask a question and another send the retry, so their servers need one state key.
    """
    if settings.workers > 1:
        if settings.store is None:
            raise CannotRun("workers: several share their sessions through a store; add --store sessions.db")
        if sys.platform != "linux":
            raise CannotRun("workers: only Linux spreads one port's connections over several processes")
    if (each := _each_process(settings)) is None:
        return
    for name, mount in settings.mounts().items():
        with naming_mount(name):
            _check_mount(mount, each)


def _check_mount(settings: Settings, each: str) -> None:
    if not settings.upstreams and settings.notes.db is None:
        raise CannotRun(f"notes.db: each {each} would have its own notes in memory; name a file for them all")
    for name, upstream in settings.upstreams.items():
        if upstream.transport == "sse" or (upstream.command and upstream.era == "legacy"):
            raise CannotRun(f"upstreams.{name}: {why_not_held(settings)}")
        if upstream.command and not upstream.shared_state:
            raise CannotRun(
                f"upstreams.{name}: each {each} starts its own copy of the command, which may refuse "
                "another's requestState. If the copies share their data and state key, "
                f"set upstreams.{name}.shared_state = true. A legacy command needs one worker and no Redis"
            )


def why_not_held(settings: Settings) -> str | None:
    """Why these settings rule out sessions that live in one process, if they do."""
    if (each := _each_process(settings)) is None:
        return None
    return (
        "a session with a legacy server on stdio or HTTP+SSE lives in one process, and its next request "
        f"may reach another {each}. Serve this server from a gateway with one worker and no Redis"
    )


def _each_process(settings: Settings) -> str | None:
    """The word for one of the processes in a message. None if only one serves the clients."""
    if settings.workers > 1:
        return "worker"
    return "replica on a Redis store" if "://" in (settings.store or "") else None
