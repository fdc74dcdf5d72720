"""What both arms are asked to do: read from a TOML file, or derived from the server's own lists."""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from msgspec import UNSET
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator
from yarl import URL

from gateway.compare import paths
from gateway.protocol.envelope import LIST_KEYS
from gateway.protocol.jsonrpc import load
from gateway.settings.documents import parse_toml
from gateway.settings.models import CannotRun, Section
from gateway.telemetry.caption import printable

NOTES_SCENARIO = Path(__file__).with_name("notes.toml")
DERIVED_READS = 10

_READS = frozenset({*LIST_KEYS, "resources/read", "prompts/get", "completion/complete"})

Catalogue = Mapping[str, list[dict[str, Any]]]
"""All that an arm lists, under the keys of its list results."""


def _checked_path(text: str) -> str:
    paths.parse(text)
    return text


def _from_json(value: object) -> object:
    """A table may be given as a string of JSON, since TOML has no null and people copy from JSON."""
    return load(value.encode()) if isinstance(value, str) else value


JsonPath = Annotated[str, AfterValidator(_checked_path)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(_from_json)]


class FormAnswer(Section):
    """The scripted answer to one elicitation."""

    action: Literal["accept", "decline", "cancel"]
    content: JsonObject | None = None


class Step(Section):
    """One request of a scenario, with the answers to the questions that it may raise."""

    name: str = ""
    enabled: bool | Literal["if read-only"] = True
    mount: str | None = None
    """The one mount that the step is for. That of `/mcp` is empty."""
    tool: str | None = None
    prompt: str | None = None
    resource: str | None = None
    method: str | None = None
    arguments: JsonObject = Field(default_factory=dict)
    roots: tuple[str, ...] | None = None
    root_argument: str | None = None
    answers: tuple[FormAnswer, ...] = ()
    samples: tuple[str, ...] = ()
    repeatable: bool | None = None
    ignore: tuple[JsonPath, ...] = ()

    @model_validator(mode="after")
    def _one_request(self) -> Self:
        if [self.tool, self.prompt, self.resource, self.method].count(None) != 3:
            raise ValueError("give exactly one of tool, prompt, resource and method")
        if self.root_argument and not self.tool:
            raise ValueError("root_argument goes with tool")
        if self.resource and self.arguments:
            raise ValueError("a resource takes no arguments")
        return self

    @property
    def title(self) -> str:
        return self.name or self.tool or self.prompt or self.resource or self.method or ""

    def request(self, root: str | None = None) -> tuple[str, dict[str, Any]]:
        """The step's method and params. `root` fills `root_argument`, for a modern arm."""
        if self.method is not None:
            return self.method, self.arguments
        if self.resource is not None:
            return "resources/read", {"uri": self.resource}
        if self.prompt is not None:
            return "prompts/get", {"name": self.prompt, "arguments": self.arguments}
        scope = {self.root_argument: root} if self.root_argument and root else {}
        return "tools/call", {"name": self.tool, "arguments": scope | self.arguments}

    def is_on(self, vouched_tools: frozenset[str]) -> bool:
        return self.tool in vouched_tools if self.enabled == "if read-only" else self.enabled

    def may_repeat(self, read_only_tools: frozenset[str]) -> bool:
        if self.repeatable is not None:
            return self.repeatable
        return self.request()[0] in _READS or self.tool in read_only_tools


class Scenario(Section):
    """The steps that both arms run, and the roots and ignored paths that the steps share."""

    roots: tuple[str, ...] = ()
    lists: bool = True
    ignore: tuple[JsonPath, ...] = ()
    steps: tuple[Step, ...] = ()

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not (self.steps or (self.lists and "lists" in self.model_fields_set)):
            raise ValueError("there are no [[steps]]; to compare the lists alone, write lists = true")
        if any(step.root_argument and len(self.roots_of(step)) != 1 for step in self.steps):
            raise ValueError("root_argument needs exactly one entry in roots")
        return self

    def for_mount(self, mount: str | None, urls: Iterable[str]) -> Self:
        """The scenario without the steps of other mounts. With no `mount`, a URL's `/NAME/mcp` names it."""
        if mount is None:
            names = (URL(url).path.rstrip("/").rpartition("/")[0].rpartition("/")[2] for url in urls)
            mount = next((name for name in names if name and name in {it.mount for it in self.steps}), "")
        steps = tuple(step for step in self.steps if step.mount in (None, mount))
        if self.steps and not steps:
            named = ", ".join(sorted({repr(step.mount) for step in self.steps}))
            raise CannotRun(printable(f"Each step is for a mount. Choose one with --mount: {named}"))
        return self.model_copy(update={"steps": steps})

    def roots_of(self, step: Step) -> tuple[str, ...]:
        return self.roots if step.roots is None else step.roots

    @property
    def first_roots(self) -> tuple[str, ...]:
        """The roots for a legacy server that asks for them only once, when its session opens."""
        return self.roots or next((step.roots for step in self.steps if step.enabled and step.roots), ())

    @property
    def root_arguments(self) -> dict[str, str]:
        return {step.tool: step.root_argument for step in self.steps if step.tool and step.root_argument}


class ScriptedAnswers:
    """Answers one run of a step, and keeps the questions. Past the end of its answers it cancels."""

    def __init__(self, step: Step, roots: tuple[str, ...]) -> None:
        self.questions: list[dict[str, Any]] = []
        self.step = step
        self.roots = roots
        self._answers = iter(step.answers)
        self._samples = iter(step.samples)

    async def __call__(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        self.questions.append({"method": method, "params": params})
        if method == "roots/list":
            return {"roots": [{"uri": uri} for uri in self.roots]}
        if method == "sampling/createMessage":
            content = {"type": "text", "text": next(self._samples, "")}
            return {"role": "assistant", "content": content, "model": "scripted", "stopReason": "endTurn"}
        answer = next(self._answers, FormAnswer(action="cancel"))
        return {"action": answer.action} | ({} if answer.content is None else {"content": answer.content})


def with_distinct_titles(steps: Iterable[Step], taken: Iterable[str]) -> list[Step]:
    """A step whose title is `taken`, or is that of an earlier step, gets its number added to it."""
    titles, distinct = set(taken), []
    for number, step in enumerate(steps, 1):
        title = step.title
        while title in titles:
            title += f" (step {number})"
        titles.add(title)
        distinct.append(step.model_copy(update={"name": title}))
    return distinct


def read_scenario(file: Path) -> Scenario:
    try:
        return parse_scenario(file.read_bytes(), file)
    except OSError as problem:
        raise CannotRun(f"Cannot read {file}: {problem}") from None


def parse_scenario(content: bytes, file: Path) -> Scenario:
    """The scenario in `content`. `file` is not read: errors name it."""
    try:
        return Scenario.model_validate(parse_toml(content, file, parse_float=_finite))
    except ValidationError as problem:
        found = (f"{_place(item['loc'])}{_complaint(item)}" for item in problem.errors())
        raise CannotRun(f"{file}: {'; '.join(found)}") from None
    except (ValueError, RecursionError) as problem:
        raise CannotRun(f"Cannot read {file}: {problem}") from None


def _finite(text: str) -> Decimal:
    if not (number := Decimal(text)).is_finite():
        raise ValueError(f"JSON has no {text}")
    return number


def _place(location: tuple[int | str, ...]) -> str:
    words = (f" {part + 1}" if isinstance(part, int) else f", {part}" for part in location)
    return "".join(words).removeprefix(", ").replace("steps ", "step ") + ": " if location else ""


def _complaint(item: Mapping[str, Any]) -> str:
    return "unknown key" if item["type"] == "extra_forbidden" else item["msg"].removeprefix("Value error, ")


def check_root_arguments(scenario: Scenario, catalogue: Catalogue) -> None:
    """Refuse a `root_argument` that a modern arm's tool lacks: a typo would show as a difference."""
    for tool in catalogue.get("tools", ()):
        argument = scenario.root_arguments.get(str(tool.get("name")))
        match tool:
            case {"name": name, "inputSchema": {"properties": {**known}}} if (
                argument and argument not in known
            ):
                raise CannotRun(printable(f"root_argument: {name} has no {argument!r}; it has {list(known)}"))


def read_only_tools(*catalogues: Catalogue) -> frozenset[str]:
    """The tools that every arm marks `readOnlyHint`."""
    return frozenset.intersection(*(_tools_hinted([each], read_only=True) for each in catalogues))


def vouched_tools(*catalogues: Catalogue) -> frozenset[str]:
    """The tools that some arm marks `readOnlyHint`, and none denies it. Old servers often give no hints."""
    return _tools_hinted(catalogues, read_only=True) - _tools_hinted(catalogues, read_only=False)


def _tools_hinted(catalogues: Iterable[Catalogue], read_only: bool) -> frozenset[str]:
    return frozenset(
        str(tool.get("name"))
        for catalogue in catalogues
        for tool in catalogue.get("tools", ())
        if isinstance(hints := tool.get("annotations"), dict) and hints.get("readOnlyHint") is read_only
    )


def derive_steps(catalogue: Catalogue, read_only: frozenset[str]) -> list[Step]:
    """Every call that writes nothing and needs no invented argument."""
    steps = []
    for tool in catalogue.get("tools", ()):
        name = str(tool.get("name"))
        if name in read_only and (arguments := _suggested(tool.get("inputSchema"))) is not None:
            steps.append(Step(tool=name, arguments=arguments))
    for prompt in catalogue.get("prompts", ()):
        if not any(isinstance(it, dict) and it.get("required") for it in prompt.get("arguments") or ()):
            steps.append(Step(prompt=str(prompt.get("name"))))
    return steps + [
        Step(resource=str(it.get("uri"))) for it in catalogue.get("resources", [])[:DERIVED_READS]
    ]


def _suggested(schema: object) -> dict[str, Any] | None:
    """The required arguments, if the schema itself offers a value for each."""
    arguments = {}
    match schema:
        case {"required": [*required], **rest}:
            properties = rest.get("properties")
            for name in map(str, required):
                arguments[name] = offered_value(
                    properties.get(name) if isinstance(properties, dict) else None
                )
    return None if UNSET in arguments.values() else arguments


def offered_value(schema: object) -> Any:
    """A value that the schema itself names, or UNSET."""
    match schema:
        case {"default": it} | {"const": it} | {"examples": [it, *_]} | {"enum": [it, *_]}:
            return it
    return UNSET
