"""The program that launched `eragate stdio`, and the ways in which it says that it is done with us."""

import asyncio
from typing import Self

from gateway.app.commands.event_loop import first_of, signals
from gateway.background import BackgroundTasks
from gateway.front.lines import StandardStreams
from gateway.upstream.child import hurry_children


class Host:
    """Watches the host's signals and streams while it is entered, and hurries the children once it has left.

    The official SDKs close the input, send SIGTERM after 2 s, and SIGKILL after 2 s more.
    """

    def __init__(self, lines: StandardStreams) -> None:
        self.has_signalled = asyncio.Event()
        """The host asks for a stop, but may still read answers."""
        self.has_left = asyncio.Event()
        """The host has signalled twice, signalled and closed the input, or closed both streams."""
        self.is_answered = asyncio.Event()
        """Set by the gateway once, after a signal, the host has had all its answers."""
        self._lines = lines
        self._signals = signals()
        self._watching = BackgroundTasks()

    async def __aenter__(self) -> Self:
        self._watching.spawn(self._watch())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._watching.close()

    async def _watch(self) -> None:
        await first_of(self._until_it_insists(), self._lines.until_abandoned())
        self.has_left.set()
        await hurry_children()

    async def _until_it_insists(self) -> None:
        await self._signals.get()
        self.has_signalled.set()
        await first_of(self._signals.get(), self._lines.input_ended.wait(), self.is_answered.wait())
