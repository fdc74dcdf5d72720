"""A 2026-07-28 client that answers `input_required` itself (basic/patterns/mrtr)."""

import asyncio
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import count
from typing import Any

from msgspec import Struct

from gateway.compare.wire import POST_HEADERS, Answer, NoMessage, Wire, opened
from gateway.protocol.envelope import (
    MODERN_VERSION,
    TASKS_EXTENSION,
    envelope,
    result_type,
    split_meta,
    with_meta,
)
from gateway.protocol.errors import INTERNAL_ERROR, Error, error
from gateway.protocol.headers import METHOD_HEADER, NAME_HEADER, NAMED_BY, VERSION_HEADER, encode_value
from gateway.protocol.jsonrpc import Fields, Response, encode_request, field, fields, raw, required
from gateway.protocol.params import InvalidAnnotation, Mirrors, find_mirrors, mirror
from gateway.settings.models import CannotRun
from gateway.upstream.identity import GATEWAY_INFO

INPUT_ROUNDS = 10
_PAUSE_SECONDS = 0.05
_INPUTS: dict[str, Any] = {"roots": {}, "sampling": {}, "elicitation": {"form": {}, "url": {}}}
_ENVELOPE = envelope(_INPUTS | {"extensions": {TASKS_EXTENSION: {}}}, GATEWAY_INFO)


class _InputRequest(Struct):
    """One question in an `input_required` result."""

    method: str
    params: Fields | None = None


class ModernClient:
    """A 2026-07-28 client that takes a call through its rounds, or its task, to the final answer."""

    version = MODERN_VERSION

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._ids = count(1)
        self._mirrors: dict[str, Mirrors] = {}

    async def open(self) -> None:
        """2026-07-28 has no handshake."""

    async def close(self) -> None:
        """2026-07-28 has no session to end."""

    async def objection(self) -> str | None:
        """Why the endpoint seems not to speak this version, if it does not."""
        try:
            response = await self._send("server/discover", {})
        except NoMessage as refusal:
            return str(refusal)
        if response.error:
            return f"it refused server/discover: {response.error.message} ({response.error.code})"
        offered = field(response.result or {}, "supportedVersions", list[str]) or []
        return None if MODERN_VERSION in offered else f"it offers {', '.join(offered) or 'no version'}"

    def note_param_headers(self, tools: Iterable[dict[str, Any]]) -> None:
        """Note which arguments of each tool must also go in headers."""
        for tool in tools:
            with suppress(InvalidAnnotation):
                self._mirrors[str(tool.get("name"))] = find_mirrors(raw(tool.get("inputSchema")))

    async def call(self, method: str, params: dict[str, Any], answer: Answer) -> Response:
        retry: Fields = {}
        rounds = 0
        while True:
            response = await self._send(method, fields(**params) | retry)
            result = response.result or {}
            if result_type(result) == "task":
                return await self._follow(result, answer)
            if result_type(result) != "input_required":
                return response
            retry = {"requestState": result["requestState"]} if "requestState" in result else {}
            if answers := await _answers(result, answer):
                retry["inputResponses"] = raw(answers)
                if (rounds := rounds + 1) > INPUT_ROUNDS:
                    raise CannotRun(f"it still asks for input after {INPUT_ROUNDS} rounds")
            else:
                await asyncio.sleep(_PAUSE_SECONDS)

    async def _follow(self, task: Fields, answer: Answer) -> Response:
        """Poll a task to its end (SEP-2663), as the gateway does for a legacy client."""
        address = fields(taskId=required(task, "taskId", str))
        answered: set[str] = set()
        while True:
            await asyncio.sleep(max((field(task, "pollIntervalMs", float) or 0) / 1000, _PAUSE_SECONDS))
            response = await self._send("tasks/get", address)
            if response.result is None:
                return response
            task = response.result
            if (status := field(task, "status", str)) in ("completed", "failed", "cancelled"):
                if (result := field(task, "result", Fields)) is not None:
                    return Response(result)
                return Response(
                    error=field(task, "error", Error) or error(INTERNAL_ERROR, f"The task is {status}")
                )
            if answers := await _answers(task, answer, answered):
                answered.update(answers)
                update = await self._send("tasks/update", address | fields(inputResponses=answers))
                if update.error:
                    return update

    async def _send(self, method: str, params: Fields) -> Response:
        headers = POST_HEADERS | {VERSION_HEADER: MODERN_VERSION, METHOD_HEADER: method}
        if method in NAMED_BY and (name := field(params, NAMED_BY[method], str)) is not None:
            headers[NAME_HEADER] = encode_value(name)
            if method == "tools/call" and "arguments" in params and self._mirrors.get(name):
                headers |= mirror(params["arguments"], self._mirrors[name])[1]
        rest, meta = split_meta(params)
        body = encode_request(next(self._ids), method, with_meta(rest, meta | _ENVELOPE))
        return await self._wire.post(headers, body)


async def _answers(result: Fields, answer: Answer, answered: Collection[str] = ()) -> dict[str, Any]:
    asked = field(result, "inputRequests", dict[str, _InputRequest]) or {}
    return {
        key: await answer(it.method, opened(it.params)) for key, it in asked.items() if key not in answered
    }
