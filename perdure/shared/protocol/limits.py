"""Size and count limits, which docs/limits.md documents, and validation of names and counts."""

from collections.abc import Iterable

from perdure.shared.protocol.keys import LIMIT_PREFIX

MAX_PAYLOAD_BYTES = 2 * 1024 * 1024
MAX_PAYLOAD_DEPTH = 100
MAX_MESSAGE_BYTES = 256 * 1024 * 1024  # all decisions of one decision task, or one graph
MAX_ID_LENGTH = 1_000
MAX_NAME_LENGTH = 256
MAX_TAGS = 50
MAX_HISTORY_EVENTS = 2_000_000
ADVISED_HISTORY_EVENTS = 10_000
MAX_OPEN_TASKS = 250_000
MAX_PENDING_SIGNALS = 10_000
MAX_PENDING_SIGNAL_BYTES = 64 * 1024 * 1024
MAX_PENDING_UPDATES = 10_000
MAX_STREAMS = 1_000  # per run
MAX_STREAM_BYTES = 64 * 1024 * 1024  # per run
MAX_STREAM_ITEM_BYTES = 1024 * 1024
MAX_DURATION_MS = 1_000 * 365 * 24 * 3_600_000
PRIORITY_RANGE = range(-(2**31), 2**31)


def check_name(label: str, text: str, max_length: int = MAX_NAME_LENGTH) -> str:
    """Returns `text` if it is a valid name. `label` is the subject of the error message."""
    if not isinstance(text, str):
        raise TypeError(f"{label} must be a string, got {type(text).__name__} {text!r:.60}")
    if not 0 < len(text) <= max_length:
        raise ValueError(f"{label} must have 1 to {max_length:,} characters, got {len(text):,}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{label} {text!r} is not valid Unicode") from None
    return text


def check_workflow_id(workflow_id: str) -> str:
    if check_name("workflow id", workflow_id, MAX_ID_LENGTH).startswith(LIMIT_PREFIX):
        raise ValueError(f"workflow id {workflow_id!r} must not start with NUL")
    return workflow_id


def check_tags(tags: str | Iterable[str]) -> tuple[str, ...]:
    """Returns the tags in order, without duplicates. A bare string is one tag."""
    unique_tags = (tags,) if isinstance(tags, str) else tuple(dict.fromkeys(tags))
    if len(unique_tags) > MAX_TAGS:
        raise ValueError(f"tags must have at most {MAX_TAGS} items, got {len(unique_tags)}")
    for tag in unique_tags:
        check_name("tag", tag)
    return unique_tags


def format_stream_count_error(name: str) -> str:
    return f"stream {name!r} would exceed the limit of {MAX_STREAMS:,} streams per run"


def format_stream_size_error(name: str) -> str:
    return (
        f"stream {name!r} would exceed its limit of {MAX_STREAM_BYTES:,} bytes per run; "
        "write to another stream, or use continue_as_new before then"
    )


def check_priority(priority: int) -> int:
    return _check_integer("priority", priority, PRIORITY_RANGE)


def check_count(label: str, count: int) -> int:
    return _check_integer(label, count, range(1, 2**31))


def _check_integer(label: str, number: int, allowed: range) -> int:
    if not isinstance(number, int) or isinstance(number, bool):
        raise TypeError(f"{label} must be an integer, not {number!r}")
    if int(number) not in allowed:
        raise ValueError(f"{label} must be from {allowed[0]:,} to {allowed[-1]:,}, not {number:,}")
    return int(number)
