"""What the soak's operator does. Each ends in a reload, while the clients go on."""

from itertools import cycle

from tests.bench.clients import LegacyClient, ModernClient, check
from tests.bench.soak import mishaps
from tests.bench.workloads import elicitation

ORIGINALS = cycle(("modern", "modern-child", "legacy", "legacy-child"))


async def reload_unchanged(gateway, http):
    await gateway.reload()


async def reload_with_another_limit(gateway, http):
    gateway.settings.values["input_rounds"] ^= 1
    await gateway.reload()


async def reload_with_servers_opened_anew(gateway, http):
    gateway.settings.values["connect_seconds"] ^= 1
    await gateway.reload()


async def add_and_remove_mount(gateway, http):
    """The mount is removed with a session and two questions still open.

    The names recur, since the gateway keeps the history and the metrics of each name that it has served.
    """
    original = next(ORIGINALS)
    name = f"guest-{original}"
    gateway.settings.guests[name] = original
    try:
        await gateway.reload()
        legacy, modern = LegacyClient(http, gateway.url(name)), ModernClient(http, gateway.url(name))
        for client in (legacy, modern):
            await client.open()
            await elicitation(client)
        await mishaps.abandon_prompt(legacy)
        await mishaps.abandon_round(modern)
    finally:
        gateway.settings.guests.clear()
        await gateway.reload()
    async with legacy.get() as response:
        check(response.status == 404, response.status)


RELOADS = (reload_unchanged, reload_with_another_limit, reload_with_servers_opened_anew, add_and_remove_mount)
