"""Drops what workflow code logs in replay and eviction, with logging, loguru or structlog."""

import logging
from functools import cache
from importlib import import_module
from typing import Any

from perdure.decider.event_loop.asyncio_compat import get_running_loop_or_none
from perdure.decider.replay.execution import Execution


def is_replaying() -> bool:
    """Whether workflow code is repeating what it has done before. False outside a workflow.

    Use it only for effects outside the run, such as metrics. A step must not depend on it.
    """
    loop = get_running_loop_or_none()
    return isinstance(loop, Execution) and (loop.suppress_logs or loop.evicted)


def patch_logging() -> None:
    """Also adds the run's ids to each record that is kept."""
    # A filter would have to be added to every logger or handler, including those created later.
    original_handle = logging.Logger.handle

    def handle_record(logger: logging.Logger, record: logging.LogRecord) -> None:
        loop = get_running_loop_or_none()
        if isinstance(loop, Execution):
            if is_replaying():
                return
            vars(record).setdefault("workflow_id", loop.workflow_id)
            vars(record).setdefault("run_id", loop.run_id)
        original_handle(logger, record)

    logging.Logger.handle = handle_record  # type: ignore[assignment]


@cache
def patch_loguru() -> None:
    handler_class = import_module("loguru._handler").Handler
    original_emit = handler_class.emit

    def emit_record(*args: Any, **kwargs: Any) -> None:
        if not is_replaying():
            original_emit(*args, **kwargs)

    handler_class.emit = emit_record


@cache
def patch_structlog() -> None:
    structlog = import_module("structlog")
    original_process = structlog.BoundLoggerBase._process_event

    def drop_event(*args: Any) -> None:
        raise structlog.DropEvent

    # It is a property, because structlog would report a wrapper's frame as the call site.
    structlog.BoundLoggerBase._process_event = property(
        lambda logger: drop_event if is_replaying() else original_process.__get__(logger)
    )
