"""Builds a tracer provider from OpenTelemetry's standard environment variables."""

import os
import sys
from importlib.metadata import entry_points

from opentelemetry import trace
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter

from perdure.shared.errors import SettingsError

ENTRY_POINT_GROUP = "opentelemetry_traces_exporter"


def install_provider(service: str, exporters: list[str]) -> None:
    if not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return  # The application or `opentelemetry-instrument` has installed one.
    name = service if service.startswith("perdure") else f"perdure-{service}"
    resource = Resource.create({SERVICE_NAME: name}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource)
    for exporter in exporters:
        provider.add_span_processor(BatchSpanProcessor(_create_exporter(exporter)))
    trace.set_tracer_provider(provider)


def _create_exporter(name: str) -> SpanExporter:
    if name == "console":
        return ConsoleSpanExporter(out=sys.stderr)  # Commands print their results to stdout.
    if name == "otlp":
        protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get(
            "OTEL_EXPORTER_OTLP_PROTOCOL"
        )
        name = "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
    plugins = entry_points(group=ENTRY_POINT_GROUP)
    if name not in plugins.names:
        package = f"opentelemetry-exporter-{name.replace('_', '-')}"
        fix = f"pip install {package}" if name.startswith("otlp_") else "check OTEL_TRACES_EXPORTER"
        raise SettingsError(f"the trace exporter {name!r} is not installed; {fix}")
    exporter: SpanExporter = plugins[name].load()()
    return exporter
