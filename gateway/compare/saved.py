"""One arm's behaviour as a file, which then stands in for that arm.

What varied between runs is written as a placeholder, so that the same behaviour always gives the same file.
"""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from gateway.compare.arm import TimedRun
from gateway.compare.client import OlderVersions
from gateway.compare.diff import Difference, json_in
from gateway.compare.documents import INDEXED_BY, Object, blocks, objects
from gateway.compare.noise import VARIES, fits_template, is_present_time, template_of
from gateway.compare.scenario import Catalogue, Scenario, Step
from gateway.compare.wire import ArmTarget, Traffic
from gateway.protocol.envelope import LIST_KEYS
from gateway.protocol.errors import Error
from gateway.protocol.jsonrpc import Response, encode, fields, load
from gateway.settings.models import CannotRun
from gateway.settings.secrets import REDACTED
from gateway.telemetry.causes import ID_IN_JSON
from gateway.telemetry.redaction import Redactor, names_a_secret
from gateway.telemetry.report import outcome_of

FORMAT = 1

_TYPES = {bool: "boolean", int: "number", Decimal: "number", str: "string", list: "array", dict: "object"}
_ANYTHING = "<any value, or none>"
_encode_sorted = msgspec.json.Encoder(decimal_format="number", order="sorted").encode
_decode = msgspec.json.Decoder(float_hook=Decimal).decode


class _SavedQuestion(Struct):
    method: str
    params: Object


class _SavedStep(Struct, omit_defaults=True):
    request: str
    """A digest of the step, whose arguments are no business of the file."""
    result: Object | None = None
    error: Object | None = None
    questions: list[_SavedQuestion] = []


class _SavedFile(Struct):
    eragate_compare_format: int
    server: str
    version: str
    scenario: str | None
    """A digest of the scenario. None for one that was derived from the server's lists."""
    steps: dict[str, _SavedStep]


def saved_text(
    server: str, version: str, scenario: Scenario | None, runs: Sequence[tuple[Step, list[TimedRun]]]
) -> bytes:
    steps = {step.title: _saved_step(step, its_runs) for step, its_runs in runs}
    saved = _SavedFile(FORMAT, server, version, _scenario_digest(scenario), steps)
    return msgspec.json.format(_encode_sorted(saved)) + b"\n"


class SavedArm:
    """Answers each step as the arm once did."""

    def __init__(self, file: Path, scenario: Scenario | None, older: OlderVersions | None) -> None:
        self.older = older
        self._saved = saved = _read(file)
        self.version = saved.version
        self.target = ArmTarget(f"{saved.server}, saved in {file}", way="as a saved file")
        if saved.scenario != _scenario_digest(scenario):
            used = "without a scenario" if saved.scenario is None else "with another scenario"
            raise CannotRun(f"{file} was saved {used}. Compare with the same steps, or save it again")

    def has(self, step: Step) -> bool:
        saved = self._saved.steps.get(step.title)
        return saved is not None and saved.request == _step_digest(step)

    async def catalogue(self, roots: tuple[str, ...] = ()) -> Catalogue:
        results = {key: self._saved.steps[method].result for method, key in LIST_KEYS.items()}
        return {key: list(objects(result.get(key))) for key, result in results.items() if result}

    async def run(self, step: Step, roots: tuple[str, ...] = ()) -> TimedRun:
        saved = self._saved.steps[step.title]
        questions = [{"method": it.method, "params": it.params} for it in saved.questions]
        return TimedRun(_response(saved), questions, Traffic(), None)


def is_placeholder_for(difference: Difference) -> bool:
    """Whether one side is a saved file's placeholder, which the other side's value fits."""
    is_absent = difference.kind in ("missing", "added")
    return any(
        saved == _ANYTHING or (not is_absent and _fits(saved, value))
        for saved, value in ((difference.a, difference.b), (difference.b, difference.a))
    )


def _fits(saved: Any, value: Any) -> bool:
    if saved in (REDACTED, _any_of_type(value)):
        return True
    return (
        isinstance(saved, str) and isinstance(value, str) and VARIES in saved and fits_template(saved, value)
    )


def _saved_step(step: Step, runs: list[TimedRun]) -> _SavedStep:
    outcomes = [outcome_of(run.response) for run in runs]
    usual = "ok" if "ok" in outcomes else outcomes[0]
    runs = [run for run in runs if outcome_of(run.response) == usual]
    answer = _generalised([_opened(run.response) for run in runs], len(runs) == 1)
    alike = [run.questions for run in runs if len(run.questions) == len(runs[0].questions)]
    questions = _generalised(alike, len(runs) == 1)
    redactor = Redactor()
    redactor.clean([step.model_dump(), answer])  # It learns the secrets, which any part may repeat.
    is_listing = step.request()[0] in LIST_KEYS
    answer = _without_secret_values(answer, redactor) if is_listing else redactor.clean(answer)
    asked = [_SavedQuestion(it["method"], _without_secret_values(it["params"], redactor)) for it in questions]
    is_error = runs[0].response.error is not None
    return _SavedStep(_step_digest(step), None if is_error else answer, answer if is_error else None, asked)


def _opened(response: Response) -> Object:
    """JSON in a text block is opened, and lists are sorted, so that a change takes few lines of a diff."""
    answer: Object = load(ID_IN_JSON.sub(b"", encode(response.error or response.result)))
    for block in _text_blocks(answer):
        block["text"] = block["text"] if (inner := json_in(block["text"])) is None else inner
    for key, name in INDEXED_BY.items():
        if isinstance(answer.get(key), list):
            answer[key] = sorted(objects(answer[key]), key=lambda item: str(item.get(name)))
    return answer


def _response(saved: _SavedStep) -> Response:
    if saved.result is None:
        return Response(error=msgspec.json.decode(encode(saved.error), type=Error))
    result = _decode(encode(saved.result))
    for block in _text_blocks(result):
        if isinstance(block["text"], dict | list):
            block["text"] = encode(block["text"]).decode()
    return Response(fields(**result))


def _text_blocks(result: Object) -> Iterator[Object]:
    return (it for it in (*blocks(result), *objects(result.get("contents"))) if "text" in it)


def _generalised(samples: list[Any], ran_once: bool) -> Any:
    """What the samples have in common, with a placeholder wherever they vary."""
    first = samples[0]
    if len(set(map(_any_of_type, samples))) > 1:
        return _ANYTHING
    if isinstance(first, dict):
        steady = [key for key in first if all(key in it for it in samples)]
        fleeting = {key: _ANYTHING for it in samples for key in it}
        return fleeting | {key: _generalised([it[key] for it in samples], ran_once) for key in steady}
    if isinstance(first, list) and len(set(map(len, samples))) == 1:
        return [_generalised(list(items), ran_once) for items in zip(*samples, strict=True)]
    if isinstance(first, str):
        return template_of(samples, ran_once)
    return first if all(it == first for it in samples) and not is_present_time(first) else _any_of_type(first)


def _any_of_type(value: object) -> str:
    return f"<any {_TYPES.get(type(value), 'null')}>"


def _without_secret_values(definition: Any, redactor: Redactor, name: str = "") -> Any:
    """In a schema, a field named `password` is no secret, though a value that it suggests may be."""
    if isinstance(definition, list):
        return [_without_secret_values(item, redactor) for item in definition]
    if not isinstance(definition, dict):
        return redactor.clean({name: definition}).popitem()[1]
    return {
        key: REDACTED
        if value and key in ("default", "const", "examples") and names_a_secret(name)
        else _without_secret_values(value, redactor, key)
        for key, value in definition.items()
    }


def _read(file: Path) -> _SavedFile:
    try:
        content = _decode(file.read_text(encoding="utf-8-sig"))
        if (number := content["eragate_compare_format"]) > FORMAT:
            raise CannotRun(f"{file} has format {number}, and this eragate reads only {FORMAT}. Upgrade it")
        saved = msgspec.convert(content, _SavedFile)
        for name in (*LIST_KEYS, *saved.steps):
            _response(saved.steps[name])
        return saved
    except OSError as problem:
        raise CannotRun(f"Cannot read {file}: {problem.strerror}. An arm is a URL or a saved file") from None
    except (ValueError, TypeError, LookupError, RecursionError) as problem:
        cause = f"it lacks {problem}" if isinstance(problem, KeyError) else problem
        raise CannotRun(f"{file} is not a file of eragate compare --save, or is damaged: {cause}") from None


def _scenario_digest(scenario: Scenario | None) -> str | None:
    if scenario is None:
        return None
    return _digest([scenario.roots, [(it.title, it.enabled, _step_digest(it)) for it in scenario.steps]])


def _step_digest(step: Step) -> str:
    """What to ignore, and how often to run, may change without a new file."""
    call = step.model_dump(
        exclude={"name", "enabled", "mount", "repeatable", "ignore"}, exclude_defaults=True
    )
    return _digest(Redactor().clean(load(encode(call))))


def _digest(value: object) -> str:
    return sha256(_encode_sorted(value)).hexdigest()[:16]
