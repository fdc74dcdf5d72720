"""The page behind URL-mode elicitation. The secret goes from the browser to here, never over MCP."""

import time
from urllib.parse import parse_qsl

from aiohttp import web

from gateway.notes.access import LOCAL, AccessPolicy, secrets_match
from gateway.notes.database import Database
from gateway.notes.state import STATE_SECONDS, sign
from gateway.pages import render

PATH = "/notes/export-setup"
SECRET_CHARACTERS = 12
_EXPIRED = "This link has expired. Start the export again."


def setup_link(key: bytes, principal: str) -> str:
    """A link bound to the principal without naming them. It is no credential: the page asks for a token."""
    expires = str(int(time.time()) + STATE_SECONDS)
    return f"{PATH}?expires={expires}&signature={sign(key, 'link', principal, expires)}"


class ExportSetupPage:
    """The web page on which a principal chooses the secret that signs their exports."""

    def __init__(self, db: Database, access: AccessPolicy) -> None:
        self._db = db
        self._access = access

    async def show(self, request: web.Request) -> web.Response:
        principal = next((it for it in self._access.tokens or [LOCAL] if self._is_for(it, request)), None)
        if principal is None:
            return _page(403, "This link is incomplete or no longer valid. Start the export again.")
        if await self._db.run(self._db.export_secret, principal) is not None:
            return _page(409, "This link has been used, and export is set up. Return to your client.")
        if _has_expired(request):
            return _page(410, _EXPIRED)
        return self._form(200, "Choose the secret that signs your exports. Keep a copy, to verify them.")

    async def save(self, request: web.Request) -> web.Response:
        try:
            form = dict(parse_qsl((await request.read()).decode(), strict_parsing=True))
        except ValueError:
            return self._form(400, "The form could not be read.")
        principal = self._access.owner_of(form.get("token", ""))
        if principal is None:
            return self._form(403, "That access token is not known.")
        # Without this check, a link sent to someone else would set up the sender's export.
        if not self._is_for(principal, request):
            return self._form(403, "This link was made for someone else, or is incomplete.")
        if _has_expired(request):
            return _page(410, _EXPIRED)
        secret = form.get("secret", "")
        if len(secret) < SECRET_CHARACTERS:
            return self._form(400, f"The secret needs at least {SECRET_CHARACTERS} characters.")
        await self._db.run(self._db.set_export_secret, principal, secret)
        # A double click sends the form twice, and the browser shows the second answer.
        kept = await self._db.run(self._db.export_secret, principal)
        if not secrets_match(secret, kept or ""):
            return _page(409, f"Export was already set up for {principal}. The first secret stays in use.")
        return _page(200, f"Export is set up for {principal}. Close this page and return to your client.")

    def _is_for(self, principal: str, request: web.Request) -> bool:
        expires, signature = request.query.get("expires", ""), request.query.get("signature", "")
        return secrets_match(signature, sign(self._db.key, "link", principal, expires))

    def _form(self, status: int, message: str) -> web.Response:
        return _page(status, message, has_form=True, needs_token=bool(self._access.tokens))


def _has_expired(request: web.Request) -> bool:
    """Check the link's signature first: that is what shows `expires` to be a number."""
    return int(request.query["expires"]) < time.time()


def _page(status: int, message: str, has_form: bool = False, needs_token: bool = False) -> web.Response:
    return render(
        "notes/setup.html",
        status,
        message=message,
        is_refusal=status != 200,
        has_form=has_form,
        needs_token=needs_token,
        secret_characters=SECRET_CHARACTERS,
    )
