"""The functions that activity code calls to inspect and report on its current attempt."""

import sys
import uuid
from typing import NoReturn

from perdure.activity_worker.execution.attempt import CompleteAsync
from perdure.activity_worker.execution.attempt_info import Info, build_info
from perdure.activity_worker.execution.context_propagation import get_current_attempt
from perdure.activity_worker.resources import opened_resources
from perdure.shared.builds.gap_analysis import DETAILS_LABEL
from perdure.shared.definitions.resources import Resource
from perdure.shared.errors import AppError, LimitExceeded
from perdure.shared.payloads.codec import encode
from perdure.shared.payloads.stream_items import encode_stream_item
from perdure.shared.protocol import limits
from perdure.shared.runtime import find_running_loop


def info() -> Info:
    """Describes the current attempt. Outside a worker, returns placeholder values."""
    attempt = get_current_attempt()
    if attempt is None:
        sys.audit("activity.info")  # The determinism guard rejects this event in workflow code.
        return Info(uuid.uuid4().hex)
    return build_info(attempt)


def heartbeat(details: object = None, *, progress: float | None = None) -> None:
    """Reports that the attempt is alive, and records `details` for a retry to resume from.

    `progress` is a fraction from 0 to 1. An omitted argument keeps its last value. In a thread,
    this raises `asyncio.CancelledError` once the attempt has been cancelled.
    """
    if progress is not None and not 0 <= progress <= 1:
        raise ValueError(f"progress must be from 0 to 1, got {progress!r}")
    payload = None if details is None else encode(details, type(details), DETAILS_LABEL)
    attempt = get_current_attempt()
    if attempt is None:
        sys.audit("activity.heartbeat")
        return
    activity = attempt.activity
    activity.payload_processor.check_size(payload, DETAILS_LABEL)
    attempt.record_heartbeat(payload, None if progress is None else float(progress))
    # On the event loop, an async activity is cancelled at its next `await` instead.
    if attempt.cancelled and not (attempt.is_async and find_running_loop()):
        attempt.raise_if_cancelled()


def write_stream(name: str, value: object) -> None:
    """Appends `value` to the workflow's stream `name`, without waiting.

    The item is stored no later than the attempt's result, and is discarded if the attempt fails.
    """
    payload, size_bytes = encode_stream_item(name, value)
    attempt = get_current_attempt()
    if attempt is None:
        sys.audit("activity.write_stream")
        return
    if (sizes := attempt.stream_sizes) is None:
        sizes = attempt.stream_sizes = {}
    # The coordinator checks the whole run. These checks bound the worker's buffer.
    if len(sizes) >= limits.MAX_STREAMS and name not in sizes:
        raise LimitExceeded(limits.format_stream_count_error(name))
    if (total_bytes := sizes.get(name, 0) + size_bytes) > limits.MAX_STREAM_BYTES:
        raise LimitExceeded(limits.format_stream_size_error(name))
    sizes[name] = total_bytes
    attempt.activity.on_stream_write(attempt, name, payload, size_bytes)


def cancelled() -> bool:
    """Whether a cancel request, a timeout or a worker shutdown has cancelled the attempt."""
    attempt = get_current_attempt()
    if attempt is None or not attempt.cancelled:
        return False
    attempt.record_cleanup()
    return True


def complete_later() -> NoReturn:
    """Exits the function and leaves the activity open for a client that has `info().token`."""
    if get_current_attempt() is None:
        raise RuntimeError("complete_later() must be called in an activity that a worker runs")
    raise CompleteAsync


def get_resource[T](resource: Resource[T], /) -> T:
    """Returns the value that `resource` has yielded in this worker process."""
    if not isinstance(resource, Resource):
        raise TypeError(f"expected a function under @activity.resource, got {resource!r}")
    attempt = get_current_attempt()
    values = attempt.activity.services.resources if attempt else opened_resources.get()
    if values is None:
        raise RuntimeError(
            f"resource {resource.name} is open only in an activity that a worker runs; "
            "in a test, use perdure.testing"
        )
    if resource not in values:
        raise AppError(
            f"resource {resource.name} is not open in this process; add it to the app, "
            "and for process=True define it at the top level of a module"
        )
    value: T = values[resource]
    return value
