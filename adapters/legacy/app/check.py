"""What `eragate check` says of a legacy server and 2026-07-28 clients."""

import asyncio
from contextlib import suppress

from adapters.legacy.lift.losses import losses
from adapters.legacy.lift.pool import SessionPool
from adapters.legacy.reshape.losses import ABLE_CLIENT
from adapters.legacy.reshape.payloads import EMPTY_LIST, UNREADABLE, objects
from adapters.legacy.servers.link import own_request
from adapters.legacy.settings import LegacySettings
from gateway.app.inspection import CheckReport
from gateway.app.mounts.members import Member
from gateway.protocol.envelope import MODERN_VERSION, envelope
from gateway.protocol.jsonrpc import Fields
from gateway.protocol.pages import pages
from gateway.upstream.probe import PROBE_SECONDS
from gateway.upstream.seam import Caller, Request, UpstreamFault


async def report_lifting(
    member: Member, is_on: bool, settings: LegacySettings, caller: Caller, report: CheckReport
) -> None:
    """Print what lifted clients lose. The server is asked for its tools only if lifting is on."""
    if not is_on:
        report.line(f"It serves no {MODERN_VERSION} client. Set lift = true, or give --lift, and it will.")
        return
    try:
        async with asyncio.timeout(PROBE_SECONDS):
            greeting, tools = await _greeting_and_tools(member, settings, caller)
    except (UpstreamFault, TimeoutError) as fault:
        report.problem(f"It cannot be lifted: {str(fault) or f'no answer within {PROBE_SECONDS} s'}")
        return
    report.line(f"{MODERN_VERSION} clients are lifted: the gateway translates for them. They lose:")
    for loss in losses(greeting, tools, member.server.children is not None):
        report.line(loss, 2)


async def _greeting_and_tools(
    member: Member, settings: LegacySettings, caller: Caller
) -> tuple[Fields, list[Fields]]:
    async def fetch(params: Fields) -> Fields:
        return (await session.request(caller, own_request("tools/list", params))).result or {}

    assert member.server.legacy_link
    pool = SessionPool(member.server.legacy_link, None, 1, PROBE_SECONDS)
    tools: list[Fields] = []
    try:
        with pool.lend(Request("tools/list", {}, envelope(ABLE_CLIENT), caller)) as session:
            await session.until_open()
            with suppress(*UNREADABLE):
                async for page in pages(fetch, settings.limits.list_pages):
                    tools += objects(page.get("tools", EMPTY_LIST))
            return session.greeting, tools
    finally:
        await pool.close()
