"""Opening the notes handler from its settings, for every command that runs it."""

import sqlite3

from gateway.front.auth.gate import BEARER
from gateway.notes import NotesHandler
from gateway.settings.models import CannotRun, Notes, read_secret


def open_notes(settings: Notes) -> NotesHandler:
    tokens = {name: token_in(variable) for name, variable in settings.tokens_env.items()}
    try:
        return NotesHandler(settings.db, settings.export_folder, tokens, settings.workspaces)
    except ValueError as problem:
        raise CannotRun(str(problem)) from None
    except (OSError, sqlite3.Error) as problem:
        raise CannotRun(f"Cannot use {settings.db} as the notes database: {problem}") from None


def token_in(variable: str) -> str:
    """The token in a variable, without the "Bearer " that it needs if `--header-env` reads it too."""
    return (read_secret(variable) or "").removeprefix(BEARER)
