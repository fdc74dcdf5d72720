"""A failure that `ask` could have prevented names the flag or the setting that would."""

from gateway.ask.capabilities import modes_of, wants_elicitation
from gateway.ask.rounds import read_round
from gateway.protocol.errors import Error
from gateway.protocol.jsonrpc import Fields, Response
from gateway.settings.models import AskSettings

_ADVICE = ". Start eragate with --ask link (or browser, or chat), and it will put the question to the user."


def advised(settings: AskSettings, error: Error) -> Error:
    """The error, with advice if it says that the client lacks elicitation."""
    if settings.is_on or not wants_elicitation(error):
        return error
    return Error(error.code, error.message.rstrip(".") + _ADVICE, error.data)


def advice_on_round(settings: AskSettings, meta: Fields, response: Response) -> str:
    """Words to end an error with, if the round has a question that the client of `meta` cannot show."""
    round = None if settings.is_on else read_round(response, modes_of(meta))
    return _ADVICE if round and round.for_person else ""
