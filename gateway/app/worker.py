"""One of the processes of `--workers`, and the channel on which its supervisor commands it."""

from gateway.app import early_sighup

if __name__ == "__main__":  # Before the imports: a SIGHUP may be sent to the whole process group.
    early_sighup.hold()

import asyncio
import os
import pickle
import socket
from contextlib import suppress
from typing import Any, Self

from gateway.app.event_loop import STOP_SIGNALS, first_of, run, signals, until_stop_signal
from gateway.app.gateway import Gateway
from gateway.settings.models import CannotRun
from gateway.telemetry.logs import configure_logging
from gateway.telemetry.metrics import Metrics

_LENGTH_BYTES = 4


class ControlChannel:
    """Messages between a supervisor and a worker. Pickles are safe: only those two hold the socket pair."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def on(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)

    async def receive(self) -> Any:
        """Raises `EOFError` once the other process has hung up or died."""
        try:
            length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
            return pickle.loads(await self._reader.readexactly(length))
        except ConnectionError:
            raise EOFError from None

    def close(self) -> None:
        self._writer.close()


async def _work() -> None:
    """Each command, `start` first, gets one reply: its result, or its `CannotRun`."""
    received = signals()
    channel = await ControlChannel.on(socket.socket(fileno=os.dup(0)))
    _, (settings, is_measured) = await channel.receive()
    configure_logging(settings.log)
    try:
        async with Gateway(settings) as gateway:
            metrics = gateway.measure() if is_measured else None
            channel.send((gateway.url, gateway.ws_url))
            await first_of(_obey(channel, gateway, metrics, received), _drain_when_told(gateway, received))
    except CannotRun as problem:
        channel.send(problem)
        with suppress(EOFError):
            while True:
                await channel.receive()


async def _obey(
    channel: ControlChannel, gateway: Gateway, metrics: Metrics | None, received: asyncio.Queue[int]
) -> None:
    """Carry out the supervisor's commands until the channel ends, so that no worker outlives it."""
    prepared = None
    with suppress(EOFError):
        while True:
            command, argument = await channel.receive()
            reply: object = None
            if command == "metrics" and metrics:
                reply = metrics.snapshot()
            elif command == "status":
                reply = await gateway.core.probed_snapshot()
            elif command == "refused":
                gateway.core.note_refused_reload(argument)
            elif command == "drain":
                received.put_nowait(STOP_SIGNALS[0])
            elif command == "prepare":
                try:
                    prepared, reply = gateway.prepare(argument), True
                except CannotRun as problem:
                    prepared, reply = None, problem
            elif command == "adopt" and prepared:
                gateway.adopt(prepared)
                prepared = None
            channel.send(reply)


async def _drain_when_told(gateway: Gateway, received: asyncio.Queue[int]) -> None:
    """A terminal signals the whole process group, so a second signal here means nothing more."""
    await until_stop_signal(received)
    await gateway.drain()


if __name__ == "__main__":
    with suppress(EOFError):
        run(_work())
