"""`notes_export`: real files below one folder, after a one-time set-up in a browser."""

import hashlib
import hmac
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.parse import parse_qsl, quote

from aiohttp import web
from pydantic import ConfigDict, Field

from gateway.notes.access import LOCAL, STATE_SECONDS, AccessPolicy, secrets_match, sign
from gateway.notes.call import ElicitationAnswer, NotesCall, Result, ToolError, WorkspaceArguments, ask, done
from gateway.notes.database import Database, Note
from gateway.pages import render

QUESTION = "export_setup"

_UNFIT_FOR_NAMES = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|]')
_TITLE_CHARACTERS = 50  # At four bytes a character, a file name stays within the usual 255 bytes.

SETUP_PATH = "/notes/export-setup"
SECRET_CHARACTERS = 12
_EXPIRED = "This link has expired. Start the export again."


class ExportArguments(WorkspaceArguments):
    """The arguments of `notes_export`."""

    model_config = ConfigDict(title="Export")

    directory: str = Field(max_length=1024, description="A new or empty directory, such as backups/monday")


def export(call: NotesCall, arguments: ExportArguments) -> Result:
    notes = call.notes_in(arguments.workspace_uri)
    if call.export_folder is None:
        raise ToolError("Export is off: the operator has not set notes.export_folder")
    path = [quote(call.principal.name, safe=""), *arguments.directory.removesuffix("/").split("/")]
    if any(name in ("", ".", "..") or _UNFIT_FOR_NAMES.search(name) for name in path):
        raise ToolError("directory must be a relative path of plain names, such as backups/monday")

    answer = call.answer(QUESTION, ElicitationAnswer)
    if answer and answer.action != "accept":
        return done("Nothing was exported: the set-up page was not opened.", files=[])
    # `accept` only says that the link may be opened. Our own record says whether set-up is done.
    secret = call.db.export_secret(call.principal.name)
    if secret is None:
        return _ask_for_setup(call, again=answer is not None)

    files = _files(notes, secret)
    try:
        _write(call.export_folder, path, files)
    except OSError as problem:
        raise ToolError(f"Cannot export to {arguments.directory}: {problem.strerror}") from None
    directory = "/".join(path)
    return done(f"Exported {len(notes)} notes to {directory}.", directory=directory, files=list(files))


def _ask_for_setup(call: NotesCall, again: bool) -> Result:
    call.need_elicitation("url")
    if call.pages_url is None:
        raise ToolError(
            "Export needs a set-up in a browser, which takes an HTTP listener "
            f"and a token for {call.principal.name} in notes.tokens_env"
        )
    message = "Set-up is not finished yet. " if again else ""
    message += "Open this page and choose the secret that signs your exports."
    url = call.pages_url + setup_link(call.db.key, call.principal.name)
    return ask(QUESTION, "elicitation/create", {"mode": "url", "message": message, "url": url})


def _files(notes: list[Note], secret: str) -> dict[str, bytes]:
    files, entries = {}, []
    for note in notes:
        name = f"{note.id}-{_UNFIT_FOR_NAMES.sub('_', note.title[:_TITLE_CHARACTERS])}.md"
        files[name] = note.body.encode()
        digest = hashlib.sha256(files[name]).hexdigest()
        entries.append({"id": note.id, "title": note.title, "file": name, "sha256": digest})
    manifest = json.dumps({"notes": entries}, ensure_ascii=False, indent=2).encode()
    signature = hmac.new(secret.encode(), manifest, "sha256").hexdigest()
    return files | {"manifest.json": manifest, "manifest.sig": f"{signature}\n".encode()}


def _write(folder: Path, path: list[str], files: dict[str, bytes]) -> None:
    with _open_directory(folder, path) as directory:
        if os.listdir(directory):
            raise ToolError("directory is not empty, and an export overwrites nothing; name a new one")
        for name, content in files.items():
            # Mode "x" is O_EXCL, which follows no link that has appeared since.
            with open(name, "xb", opener=partial(os.open, mode=0o600, dir_fd=directory)) as file:
                file.write(content)


@contextmanager
def _open_directory(folder: Path, path: list[str]) -> Iterator[int]:
    """Each step opens a child of the open parent, so no link can be swapped in after a check."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    current = os.open(folder, os.O_DIRECTORY)
    try:
        for name in path:
            with suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=current)
            parent, current = current, os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=current)
            os.close(parent)
        yield current
    except NotADirectoryError:
        raise ToolError("directory passes through a symbolic link or a file") from None
    finally:
        os.close(current)


def setup_link(key: bytes, principal: str) -> str:
    """A link bound to the principal without naming them. It is no credential: the page asks for a token."""
    expires = str(int(time.time()) + STATE_SECONDS)
    return f"{SETUP_PATH}?expires={expires}&signature={sign(key, 'link', principal, expires)}"


class ExportSetupPage:
    """The web page on which a principal chooses the secret that signs their exports.

    The secret goes from the browser to here, never over MCP.
    """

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
