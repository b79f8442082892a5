"""Enables tracing, metrics and probes, and names the extra to install if a library is missing."""

import os
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import (
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    closing,
    contextmanager,
)
from typing import TYPE_CHECKING

from perdure.shared.config.settings import Settings
from perdure.shared.errors import SettingsError
from perdure.shared.hooks import Observer, observers
from perdure.shared.interception import (
    BaseInterceptor,
    add_process_interceptor,
    subprocess_interceptors,
)

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider
    from prometheus_client import CollectorRegistry

    from perdure.telemetry.health import Role

OTLP_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def format_missing_extra(feature: str) -> str:
    return f"{feature} need an extra: pip install 'perdure[telemetry]'"


@contextmanager
def _require_extra(feature: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError:
        raise SettingsError(format_missing_extra(feature)) from None


def _add_observer(observer: Observer) -> Callable[[], None]:
    """Each observer is an interceptor too. The returned function can be called repeatedly."""
    assert isinstance(observer, BaseInterceptor)
    stack = ExitStack()
    observers.append(observer)
    stack.callback(observers.remove, observer)
    stack.callback(add_process_interceptor(observer))
    return stack.close


_tracing = ExitStack()  # Closing it disables the tracing that was enabled last.


def enable_tracing(provider: TracerProvider | None = None) -> Callable[[], None]:
    """Traces this process's clients and roles, and returns a function that disables tracing.

    Spans go to `provider`, which defaults to OpenTelemetry's global provider.
    """
    with _require_extra("traces"):
        from perdure.telemetry.traces import SUBPROCESS_INTERCEPTOR, TracingInterceptor

    _tracing.close()
    stack = _tracing.enter_context(ExitStack())
    stack.callback(_add_observer(TracingInterceptor(provider)))
    subprocess_interceptors.append(SUBPROCESS_INTERCEPTOR)
    stack.callback(subprocess_interceptors.remove, SUBPROCESS_INTERCEPTOR)
    return stack.close


def configure_tracing(service: str) -> None:
    """Exports traces if OpenTelemetry's environment variables configure an exporter."""
    default = "otlp" if any(map(os.environ.get, OTLP_ENDPOINTS)) else "none"
    exporters = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() or default
    if exporters == "none" or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return
    with _require_extra("traces"):
        from perdure.telemetry.exporters import install_provider

    install_provider(service, [name.strip() for name in exporters.split(",")])
    enable_tracing()


def enable_metrics(registry: CollectorRegistry | None = None) -> Callable[[], None]:
    """Records this process's tasks, commits and calls in a registry that the application serves."""
    with _require_extra("metrics"):
        from prometheus_client import REGISTRY

        from perdure.telemetry.metrics import MetricsObserver

    return _add_observer(MetricsObserver(registry or REGISTRY))


@asynccontextmanager
async def serve_monitoring(settings: Settings, roles: Sequence[Role]) -> AsyncIterator[int | None]:
    """Serves probes and metrics for started roles if `telemetry_port` is set. Yields the port."""
    if settings.telemetry_port is None:
        yield None
        return
    from perdure.telemetry.health import HealthMonitor
    from perdure.telemetry.server import Response, TelemetryServer

    async with AsyncExitStack() as stack:
        health = stack.enter_context(closing(HealthMonitor(roles)))
        routes: dict[str, Callable[[], Response]] = {
            "/healthz": lambda: Response.from_check(health.check_liveness()),
            "/readyz": lambda: Response.from_check(health.check_readiness()),
        }
        try:
            from perdure.telemetry.metrics import MetricsEndpoint
        except ModuleNotFoundError:
            body = f"{format_missing_extra('metrics')}\n".encode()
            routes["/metrics"] = lambda: Response(501, body)
        else:
            metrics = MetricsEndpoint(roles, health)
            stack.callback(_add_observer(metrics.observer))
            routes["/metrics"] = metrics.handle_scrape
        server = TelemetryServer(settings.telemetry_host, settings.telemetry_port, routes)
        stack.push_async_callback(server.stop)
        yield server.server_address[1]
