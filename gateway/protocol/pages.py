"""The pages of a list (2026-07-28, server/utilities/pagination)."""

from collections.abc import AsyncIterator, Awaitable, Callable

from gateway.protocol.jsonrpc import Fields, field, fields

FetchPage = Callable[[Fields], Awaitable[Fields]]
"""Given `{}` or a `cursor` to add to the params, the result of one list request."""


def next_cursor(page: Fields) -> str | None:
    """The page's `nextCursor`, or None on the last page. An empty cursor is a cursor like any other."""
    return field(page, "nextCursor", str)


async def pages(fetch: FetchPage, limit: int, first: Fields | None = None) -> AsyncIterator[Fields]:
    """At most `limit` pages, beginning with `first` if that is at hand.

    If the last of them still has a `next_cursor`, the list is incomplete. Some servers write an empty
    cursor on their last page and serve the first again for it, which ends the list.
    """
    page = start = await fetch({}) if first is None else first
    for _ in range(limit - 1):
        if (cursor := next_cursor(page)) is None:
            break
        following = await fetch(fields(cursor=cursor))
        if not cursor and following in (start, page):
            page = {name: value for name, value in page.items() if name != "nextCursor"}
            break
        yield page
        page = following
    yield page
