"""A finished call as a step without its credentials, and the scenario file that `--record` adds it to."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from msgspec import Struct, json

from gateway.compare.scenario import FormAnswer, Step, parse_scenario
from gateway.compare.scenario_text import step_text
from gateway.protocol.jsonrpc import load
from gateway.protocol.rounds import ELICIT, ROOTS, SAMPLE
from gateway.settings.documents import as_list, at
from gateway.settings.models import MIB, CannotRun
from gateway.settings.secrets import SHORTEST_SECRET, replace_privately
from gateway.telemetry.redaction import UNLISTED, ListedTools, Redactor, ToolTraits, secret_fields

STEP_KEYS = {"tools/call": "tool", "prompts/get": "prompt", "resources/read": "resource"}
"""The methods that are recorded, and the key under which a step names the subject of each."""

_MAY_WRITE = "Switched off: the server says that this tool may write."
_NO_HINT = (
    "Switched off unless an arm marks this tool readOnlyHint: the server gave no hint, so it may write."
)
_REDACTED = "Switched off: REDACTED stands where a value looked like a credential."
_UNLISTED = "Switched off: the gateway had not seen the tool listed, so any argument might be a password."
_READ = ToolTraits(read_only=True, secret_arguments=frozenset())
"""A prompt or a resource, neither of which has a schema."""


STEPS = 500
STEPS_A_KIND = 20
FILE_BYTES = 2 * MIB
_LOCK_SECONDS = 5
_OWNER_ONLY = 0o600
_HEADING = b"""\
# Calls recorded by eragate, for `eragate compare --scenario FILE`.
# They hold what people typed, so read this file before you share it.
# To run a step that is switched off, remove its `enabled`.
lists = true
"""
_TRIAL_STEP = b'\n[[steps]]\nmethod = "ping"\n'


class AnsweredQuestion(Struct, frozen=True):
    """A server's request to the client during a call. `params` and `result` are JSON."""

    method: str
    params: bytes
    result: bytes


class RecordedCall(Struct, frozen=True):
    """A call that got a result. `subject` is its tool, prompt or URI, and `arguments` is JSON."""

    mount: str
    method: str
    subject: str
    arguments: bytes
    questions: tuple[AnsweredQuestion, ...] = ()

    @property
    def size(self) -> int:
        asked = sum(len(it.method) + len(it.params) + len(it.result) for it in self.questions)
        return len(self.subject) + len(self.arguments) + asked

    @property
    def kind(self) -> tuple[str, str, str]:
        return kind_of(self.mount, self.method, self.subject)

    def traits(self, tools: ListedTools) -> ToolTraits:
        return tools.traits(self.mount, self.subject) if self.method == "tools/call" else _READ


def kind_of(mount: str, method: str, name: str) -> tuple[str, str, str]:
    """Calls of one kind share a limit. A mount's resources are one kind, since URIs have no end."""
    return mount, method, "" if method == "resources/read" else name


def as_step(call: RecordedCall, traits: ToolTraits, secrets: tuple[str, ...]) -> tuple[Step, list[str]]:
    """The step and its comments. Raises `ValueError` for a call that no step can express."""
    redactor = Redactor([it for it in secrets if len(it) >= SHORTEST_SECRET])
    given = load(call.arguments) or {}
    arguments = redactor.clean(given, traits.secrets_among(given))
    roots, answers, samples = None, [], []
    for question in call.questions:
        params, result = load(question.params), load(question.result)
        if question.method == ROOTS:
            roots = redactor.clean([at(root, "uri") for root in as_list(at(result, "roots"))])
        elif question.method == SAMPLE:
            texts = [at(block, "text") for block in as_list(at(result, "content"))]
            samples.append(redactor.clean("".join(text for text in texts if isinstance(text, str))))
        elif question.method == ELICIT:
            content = redactor.clean(at(result, "content"), secret_fields(params))
            answers.append(FormAnswer(action=at(result, "action") or "cancel", content=content))
    subject = redactor.clean(call.subject) if call.method == "resources/read" else call.subject
    cautions = {True: [], False: [_MAY_WRITE], None: [_NO_HINT]}[traits.read_only]
    if redactor.found:
        cautions = [_UNLISTED] if traits is UNLISTED else [*cautions, _REDACTED]
    step = {
        "mount": call.mount,  # Even that of `/mcp`: a step that names none is sent to every server.
        STEP_KEYS[call.method]: subject,
        "arguments": arguments,
        "roots": roots,
        "answers": answers,
        "samples": samples,
        "enabled": "if read-only" if cautions == [_NO_HINT] else not cautions,
    }
    return Step.model_validate(step), cautions


class RecordingFile:
    """A scenario that several processes add steps to, and that is whole at every moment.

    A writer takes a lock, reads what is there, and renames a longer copy over it. Every method blocks.
    """

    def __init__(self, path: Path) -> None:
        """Creates the file, or checks that steps can be added to it. Raises `CannotRun` if not."""
        self.is_full = False
        self.full_kinds: frozenset[tuple[str, str, str]] = frozenset()
        self._path = Path(os.path.realpath(path))
        self._content = b""
        self._identities: set[bytes] = set()
        self._per_kind: Counter[tuple[str, str, str]] = Counter()
        try:
            if str(path) == "-" or (self._path.exists() and not self._path.is_file()):
                raise CannotRun("it is not a regular file")
            if not self._path.parent.is_dir():
                raise CannotRun(f"there is no folder {path.parent}")
            self._draft = self._path.with_name(f".{self._path.name}.new")
            lock = self._path.with_name(f".{self._path.name}.lock")
            self._lock = FileLock(lock, timeout=_LOCK_SECONDS, mode=_OWNER_ONLY)
            self.add(())
            self._path.chmod(_OWNER_ONLY)
        except (CannotRun, OSError) as problem:
            raise CannotRun(f"Cannot record to {path}: {problem}") from None

    def add(self, steps: Iterable[tuple[Step, list[str]]]) -> None:
        """Append each step, under its comments, unless the file has it or has reached a limit."""
        with self._lock:
            stored = self._path.read_bytes() if self._path.exists() else b""
            self._catch_up(stored if stored.strip() else _HEADING)
            for step, comments in steps:
                if self._has_room_for(step):
                    self._append(step_text(step, comments).encode())
            if self._content != stored:
                replace_privately(self._path, self._draft, self._content)
        self.full_kinds = frozenset(kind for kind, count in self._per_kind.items() if count >= STEPS_A_KIND)

    def _catch_up(self, stored: bytes) -> None:
        """Take in what other workers have added, or all of a file that someone has edited or removed."""
        if stored == self._content:
            return
        if self._content and stored.startswith((self._content + b"\n# ", self._content + b"\n[[steps]]")):
            with suppress(CannotRun):
                self._note(self._steps_in(stored[len(self._content) :]))
                self._content = stored
                return
        try:
            steps = self._steps_in(stored)
        except CannotRun as problem:
            raise CannotRun(f"it is not a recording. Name another file, or mend it ({problem})") from None
        self._identities.clear()
        self._per_kind.clear()
        self.is_full = False
        self._note(steps)
        self._content = stored

    def _steps_in(self, content: bytes) -> tuple[Step, ...]:
        """The steps in `content`. A trial step is appended, which fails if the steps are an inline array."""
        return parse_scenario(content + _TRIAL_STEP, self._path).steps[:-1]

    def _has_room_for(self, step: Step) -> bool:
        is_new = _identity(step) not in self._identities
        return is_new and not self.is_full and self._per_kind[_kind(step)] < STEPS_A_KIND

    def _append(self, text: bytes) -> None:
        if len(self._content) + len(text) > FILE_BYTES:
            self.is_full = True
            return
        try:
            steps = self._steps_in(text)
        except CannotRun:
            return  # A step that cannot be read back would spoil the whole file.
        self._note(steps)
        self._content += text

    def _note(self, steps: Iterable[Step]) -> None:
        for step in steps:
            self._identities.add(_identity(step))
            self._per_kind[_kind(step)] += 1
        self.is_full |= self._per_kind.total() >= STEPS


def _kind(step: Step) -> tuple[str, str, str]:
    return kind_of(step.mount or "", step.request()[0], step.tool or step.prompt or "")


def _identity(step: Step) -> bytes:
    """Two steps are the same call whatever the order of their keys, and whether or not they are on."""
    call = step.model_dump(include={"tool", "prompt", "resource", "arguments", "roots", "answers", "samples"})
    return json.encode([step.mount or "", call], order="sorted")
