"""LEGACY: filling a tool's scope argument from the client's roots, once, before the first round."""

from msgspec.structs import replace

from adapters.legacy.calls.record import Answer, NeedsAnswers, Unanswered
from adapters.legacy.reshape.roots import Root, choice_form, listed_roots, local_path
from adapters.legacy.translate.rounds import Exchange
from gateway.protocol.jsonrpc import NULL, Fields, field, fields, load, raw
from gateway.protocol.rounds import ROOTS

_LIST_ROOTS = fields(roots={"method": ROOTS})


async def begin(exchange: Exchange, tool_name: str) -> NeedsAnswers | None:
    """Fill in the tool's scope argument if need be. Returns a question if the client must be asked."""
    session, work = exchange.session, exchange.work
    if "roots" not in load(session.record.capabilities):
        return None
    tool = await exchange.side.stack.catalog.find(tool_name, exchange.meta, exchange.call.caller)
    argument = exchange.side.policy.argument_for(tool_name, tool.definition) if tool else None
    if argument is None or _arguments(exchange).get(argument.name, NULL) != NULL:
        return None
    work.argument, work.as_path, work.as_array = argument.name, argument.as_path, argument.as_array
    if session.record.roots is not None and session.is_shared:
        # A change of roots may have reached another process a moment ago.
        await session.refresh()
    if (remembered := session.record.roots) is not None:
        exchange.call.note_feature("roots")
        return _choose(exchange, exchange.side.policy.admit(fields(roots=remembered)))
    if not exchange.can_ask:
        return _choose(
            exchange, exchange.side.policy.fallback, "its roots cannot be asked for on this request"
        )
    work.step, work.roots_epoch = "roots", session.record.roots_epoch
    return exchange.ask(exchange.prompts(_LIST_ROOTS), advice=_advice(exchange))


async def take_roots(exchange: Exchange, answer: Answer) -> NeedsAnswers | None:
    """Fill in the argument from the client's roots. Returns a question if one of several must be chosen."""
    session, epoch = exchange.session, exchange.work.roots_epoch
    # Only a client that tells of changes can have its roots remembered.
    if answer.value is not None and session.record.announces_roots:
        given = tuple(listed_roots(answer.value))
        await session.change_even_if_unstored(
            lambda record: replace(record, roots=given) if record.roots_epoch == epoch else record
        )
    return _choose(exchange, exchange.roots_in(answer))


def take_choice(exchange: Exchange, answer: Answer) -> None:
    value = answer.value or {}
    exchange.note_if_instant(value)
    content = load(value.get("content", NULL)) or {}
    if field(value, "action", str) != "accept" or content.get("root") not in exchange.work.choices:
        raise Unanswered(
            "None of the client's roots was chosen", quoted=f". {_advice(exchange, exchange.work.choices)}"
        )
    _fill(exchange, (content["root"],))


def _choose(
    exchange: Exchange, roots: list[Root], lack: str = "it gave no usable root"
) -> NeedsAnswers | None:
    work = exchange.work
    roots = [root for root in roots if not work.as_path or local_path(root.uri)]
    uris = tuple(root.uri for root in roots)
    if not roots:
        raise Unanswered(f"The client left out {work.argument}, and {lack}", quoted=f". {_advice(exchange)}")
    if len(roots) == 1 or work.as_array:
        _fill(exchange, uris)
        return None
    try:
        prompts = exchange.prompts({"root": choice_form(work.argument, roots)})
    except Unanswered:
        reason = "The client has several roots, and cannot ask which one is meant"
        raise Unanswered(reason, quoted=f". {_advice(exchange, uris)}") from None
    work.step, work.choices = "choice", uris
    return exchange.ask(prompts, advice=_advice(exchange, uris))


def _fill(exchange: Exchange, uris: tuple[str, ...]) -> None:
    work, values = exchange.work, _as_wanted(exchange, uris)
    value = values if work.as_array else values[0]
    work.params = {**work.params, "arguments": raw({**_arguments(exchange), work.argument: raw(value)})}
    work.choices = ()


def _as_wanted(exchange: Exchange, uris: tuple[str, ...]) -> list[str]:
    return [(exchange.work.as_path and local_path(uri)) or uri for uri in uris]


def _arguments(exchange: Exchange) -> Fields:
    return field(exchange.work.params, "arguments", Fields) or {}


def _advice(exchange: Exchange, uris: tuple[str, ...] = ()) -> str:
    work = exchange.work
    kind = "folder's full path" if work.as_path else "file:// URI"
    wanted = f"an array, each item a {kind}" if work.as_array else f"a {kind}"
    value = f"one of {', '.join(_as_wanted(exchange, uris))}" if uris else wanted
    return f"Call the tool again with the argument {work.argument} set to {value}."
