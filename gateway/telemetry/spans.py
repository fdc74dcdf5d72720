"""OpenTelemetry spans, by the semantic conventions for MCP (semantic-conventions-genai, gen-ai/mcp.md).

The conventions would have a server's error message and a resource's URI too. Both can quote arguments.
"""

import asyncio
import threading
from contextlib import suppress
from dataclasses import dataclass

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from yarl import URL

from gateway.protocol.envelope import LISTEN
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import Fields, Response, field, fields
from gateway.telemetry.causes import cause_of
from gateway.telemetry.logs import NAME_CHARACTERS
from gateway.telemetry.report import outcome_of
from gateway.telemetry.taps import Crossing

CLOSE_SECONDS = 2

_W3C = TraceContextTextMapPropagator()
_TARGETS = {"tools/call": "gen_ai.tool.name", "prompts/get": "gen_ai.prompt.name"}


@dataclass
class _CallSpan:
    span: Span
    last_sent_ns: int
    """Where it ends if another process goes on with the call."""


class Spans:
    """The tap that sends spans over OTLP/HTTP, from a thread. The SDK reads the `OTEL_*` variables."""

    def __init__(self) -> None:
        resource = Resource.create({SERVICE_NAME: "eragate"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("eragate")

    def see(self, crossing: Crossing) -> None:
        """The client's request gets a server span, and each round and question a client span under it."""
        call = crossing.call
        if crossing.is_request and not crossing.is_sent:
            parent = _W3C.extract(_carrier_in(crossing.message.params or {}) or call.carrier, Context())
            call.notes[self] = _CallSpan(self._start(crossing, SpanKind.SERVER, parent), crossing.at_ns)
        # A listen is shared, and outlasts the call that opened it.
        elif crossing.is_request and (whole := call.notes.get(self)) and crossing.message.method != LISTEN:
            whole.last_sent_ns = crossing.at_ns
            span = self._start(crossing, SpanKind.CLIENT, set_span_in_context(whole.span))
            carrier: dict[str, str] = {}
            _W3C.inject(carrier, set_span_in_context(span))
            crossing.context |= fields(**carrier)

    def end(self, request: Crossing, response: Response | None, cause: str) -> None:
        if (span := request.notes.get(self)) is None:
            return
        span.set_attributes(_wire_attributes(request))
        if response is None and not cause:
            span.end(request.call.notes[self].last_sent_ns)
            return
        if response is None or outcome_of(response) != "ok":
            error_type = "tool_error" if response else "no_response"
            if response and response.error:
                error_type = str(response.error.code)
                span.set_attribute("rpc.response.status_code", error_type)
            span.set_attribute("error.type", error_type)
            if response:
                is_answer = request.is_sent and not request.server
                cause = "The client answered with an error" if is_answer else str(cause_of(response))
            span.set_status(StatusCode.ERROR, cause)
        span.end()

    async def close(self) -> None:
        """Export what is left, for `CLOSE_SECONDS` at most. The SDK would wait half a minute."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        await asyncio.to_thread(closing.join, CLOSE_SECONDS)

    def _start(self, request: Crossing, kind: SpanKind, parent: Context) -> Span:
        name = method = (request.message.method or "")[:NAME_CHARACTERS]
        attributes = {"mcp.method.name": method}
        if request.call.session:
            attributes["mcp.session.id"] = request.call.session
        if method == "tools/call":
            attributes["gen_ai.operation.name"] = "execute_tool"
        with suppress(RpcError):
            if method in _TARGETS and (target := field(request.message.params or {}, "name", str)):
                attributes[_TARGETS[method]] = target = target[:NAME_CHARACTERS]
                name = f"{method} {target}"
        span = request.notes[self] = self._tracer.start_span(
            name, parent, kind, attributes, None, request.at_ns
        )
        return span


def _wire_attributes(request: Crossing) -> dict[str, str | int]:
    """These are read at a request's end, since its id and a handshake's version are settled on the way."""
    client, server, id = request.call.client, request.server, request.message.id
    is_pipe = server.url is None if server else client.transport == "stdio"
    url = URL(server.url if server and server.url else "")
    attributes = {
        "jsonrpc.request.id": str(id)[:NAME_CHARACTERS] if isinstance(id, int | float | str) else None,
        "mcp.protocol.version": server.protocol if server else client.protocol,
        "network.transport": "pipe" if is_pipe else "tcp",
        "server.address": url.host,
        "server.port": url.port,
    }
    return {name: value for name, value in attributes.items() if value is not None}


def _carrier_in(params: Fields) -> dict[str, str]:
    with suppress(RpcError):
        meta = field(params, "_meta", Fields) or {}
        if "traceparent" in meta:
            return {key: field(meta, key, str) or "" for key in ("traceparent", "tracestate") if key in meta}
    return {}
