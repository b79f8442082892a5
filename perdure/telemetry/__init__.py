"""Logs, metrics, traces and probes. Each imports its libraries only when it is enabled."""

from perdure.telemetry.logs import JsonFormatter, RunIds
from perdure.telemetry.setup import enable_metrics, enable_tracing

__all__ = ["JsonFormatter", "RunIds", "enable_metrics", "enable_tracing"]
