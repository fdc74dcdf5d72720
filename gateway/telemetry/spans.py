"""OpenTelemetry spans, by the semantic conventions for MCP (semantic-conventions-genai, gen-ai/mcp.md).

The conventions would have a server's error message and a resource's URI too. Both can quote arguments.
"""

import threading
from contextlib import suppress
from time import time_ns

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from gateway.protocol.envelope import LISTEN
from gateway.protocol.errors import RpcError
from gateway.protocol.jsonrpc import Fields, Message, Response, field, fields
from gateway.telemetry.causes import Failure, cause_of
from gateway.telemetry.logs import NAME_CHARACTERS
from gateway.telemetry.report import outcome_of
from gateway.telemetry.taps import CallOrigin, Wire

CLOSE_SECONDS = 2

_W3C = TraceContextTextMapPropagator()
_TARGETS = {"tools/call": "gen_ai.tool.name", "prompts/get": "gen_ai.prompt.name"}


class Spans:
    """The tap that sends spans over OTLP/HTTP, from a thread. The SDK reads the `OTEL_*` variables."""

    def __init__(self) -> None:
        resource = Resource.create({SERVICE_NAME: "eragate"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("eragate")

    def begin(self, origin: CallOrigin, request: Message | None) -> "_CallSpan":
        return _CallSpan(self._tracer, origin, request)

    def close(self) -> None:
        """Export what is left, for `CLOSE_SECONDS` at most. The SDK would wait half a minute."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(CLOSE_SECONDS)


class _RequestSpan:
    """The client span of a round or a question."""

    def __init__(self, span: Span | None, wire: Wire) -> None:
        self._span = span
        self._wire = wire
        self._began = time_ns()
        carrier: dict[str, str] = {}
        if span:
            _W3C.inject(carrier, set_span_in_context(span))
        self.context = fields(**carrier)

    def end(self, response: Response | None, cause: str) -> None:
        if response and response.error and self._wire == "client":
            response = Failure(error=response.error, cause="The client answered with an error")
        if self._span:
            _end(self._span, response, cause, self._began)


class _CallSpan:
    """The server span of a call."""

    def __init__(self, tracer: Tracer, origin: CallOrigin, request: Message | None) -> None:
        self._tracer = tracer
        self._span: Span | None = None
        self._last_seen = time_ns()
        self._session = {"mcp.session.id": origin.session} if origin.session else {}
        if request:
            client = origin.client
            attributes = {
                "mcp.protocol.version": client.protocol,
                "network.transport": "pipe" if client.transport == "stdio" else "tcp",
            }
            if isinstance(request.id, int | float | str):
                attributes["jsonrpc.request.id"] = str(request.id)[:NAME_CHARACTERS]
            parent = _W3C.extract(_carrier_in(request.params or {}) or origin.carrier, Context())
            self._span = self._start(request, SpanKind.SERVER, parent, attributes)

    def request(self, wire: Wire, message: Message) -> _RequestSpan:
        self._last_seen = time_ns()
        # A listen is shared, and outlasts the call that opened it.
        if self._span is None or message.method == LISTEN:
            return _RequestSpan(None, wire)
        return _RequestSpan(self._start(message, SpanKind.CLIENT, set_span_in_context(self._span), {}), wire)

    def message(self, wire: Wire, is_sent: bool, message: Message) -> None:
        """Notifications get no spans."""

    def end(self, response: Response | None, cause: str) -> None:
        if self._span:
            _end(self._span, response, cause, self._last_seen)

    def _start(self, request: Message, kind: SpanKind, parent: Context, attributes: dict[str, str]) -> Span:
        name = method = (request.method or "")[:NAME_CHARACTERS]
        attributes |= {"mcp.method.name": method, **self._session}
        if method == "tools/call":
            attributes["gen_ai.operation.name"] = "execute_tool"
        with suppress(RpcError):
            if method in _TARGETS and (target := field(request.params or {}, "name", str)):
                attributes[_TARGETS[method]] = target = target[:NAME_CHARACTERS]
                name = f"{method} {target}"
        return self._tracer.start_span(name, parent, kind, attributes)


def _carrier_in(params: Fields) -> dict[str, str]:
    with suppress(RpcError):
        meta = field(params, "_meta", Fields) or {}
        if "traceparent" in meta:
            return {key: field(meta, key, str) or "" for key in ("traceparent", "tracestate") if key in meta}
    return {}


def _end(span: Span, response: Response | None, cause: str, last_seen: int) -> None:
    if response is None and not cause:
        span.end(last_seen)
        return
    if response is None or outcome_of(response) != "ok":
        error_type = "tool_error" if response else "no_response"
        if response and response.error:
            error_type = str(response.error.code)
            span.set_attribute("rpc.response.status_code", error_type)
        span.set_attribute("error.type", error_type)
        span.set_status(StatusCode.ERROR, cause_of(response) if response else cause)
    span.end()
