"""LEGACY: the cookies of one session, with which a balancer keeps it on one replica of its server.

A session talks to one URL and is short-lived, so `Domain`, `Path` and a future expiry are not kept.
"""

import time
from collections.abc import Mapping
from http.cookies import Morsel

from aiohttp import ClientResponse

COOKIE_BYTES = 8192
"""The most that one session keeps, names and values together."""


def add_cookies(headers: dict[str, str], cookies: Mapping[str, str]) -> None:
    """Put a session's cookies in `headers`, after any that the settings give or forward."""
    if cookies:
        given = [headers.pop(name) for name in list(headers) if name.lower() == "cookie"]
        headers["Cookie"] = "; ".join([*given, *(f"{name}={value}" for name, value in cookies.items())])


def keep_cookies(cookies: dict[str, str], reply: ClientResponse) -> None:
    """Update `cookies` from a reply. They go to the store, so one that repeats the token is left out."""
    if "Set-Cookie" not in reply.headers:
        return
    token = reply.request_info.headers.get("Authorization", "").rpartition(" ")[2]
    for name, cookie in reply.cookies.items():
        cookies.pop(name, None)
        value = cookie.coded_value
        size = sum(len(key) + len(kept) for key, kept in [*cookies.items(), (name, value)])
        is_secret = bool(token) and token in cookie.value
        if size <= COOKIE_BYTES and value.isprintable() and not is_secret and not _has_expired(cookie):
            cookies[name] = value


def _has_expired(cookie: Morsel[str]) -> bool:
    """RFC 6265, 5.3: `Max-Age` comes before `Expires`."""
    if age := cookie["max-age"]:
        return bool(age.startswith("-") or not age.strip("0"))
    from http.cookiejar import http2time  # type: ignore[attr-defined]

    expiry = http2time(cookie["expires"])
    return expiry is not None and bool(expiry <= time.time())
