"""Sends Perdure's errors to Sentry, whose SDK 3 reports no log record by default."""

import logging
import sys
from importlib import import_module


def report_to_sentry(record: logging.LogRecord) -> bool:
    """A log filter that drops nothing. An app's own `LoggingIntegration` takes precedence."""
    sentry_sdk = sys.modules.get("sentry_sdk") if record.levelno >= logging.ERROR else None
    if sentry_sdk and sentry_sdk.get_client().get_integration("logging") is None:
        import_module("sentry_sdk.integrations.logging").EventHandler().handle(record)
    return True
