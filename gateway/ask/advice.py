"""A failure that `ask` could have prevented names the flag or the setting that would."""

from gateway.ask.capabilities import modes_of, wants_elicitation
from gateway.ask.rounds import unshowable
from gateway.protocol.errors import Error
from gateway.protocol.jsonrpc import Fields
from gateway.protocol.rounds import why_too_large
from gateway.settings.models import AskSettings

_ADVICE = ". Start eragate with --ask link (or browser, or chat), and it will put the question to the user."


def advised(settings: AskSettings, error: Error) -> Error:
    """The error, with advice if it says that the client lacks elicitation."""
    if settings.is_on or not wants_elicitation(error):
        return error
    return Error(error.code, error.message.rstrip(".") + _ADVICE, error.data)


def advice_on_round(settings: AskSettings, meta: Fields, requests: Fields) -> str:
    """Words to end an error with, if the round has a question that the client of `meta` cannot show."""
    is_helpful = not settings.is_on and not why_too_large(requests) and unshowable(requests, modes_of(meta))
    return _ADVICE if is_helpful else ""
