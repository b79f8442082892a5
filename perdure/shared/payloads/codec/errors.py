"""The codec's internal exception, and the text of its error messages."""

import reprlib
from typing import Any, Self

from perdure.shared.errors import PayloadError, truncate_line
from perdure.shared.protocol.limits import MAX_MESSAGE_BYTES, MAX_PAYLOAD_DEPTH

TOO_DEEP = f"is nested more than {MAX_PAYLOAD_DEPTH} levels deep, or contains itself"
TOO_LARGE = f"is larger than {MAX_MESSAGE_BYTES:,} bytes, the maximum size of any payload"

type ValuePath = tuple[str, ...]  # segments such as ".items" and "[3]"

_short_repr = reprlib.Repr(maxlevel=2, maxstring=60, maxother=80, maxlong=40)


def format_value(value: Any) -> str:
    """Returns a short, single-line repr of `value`. Never raises."""
    try:
        return truncate_line(_short_repr.repr(value), 160)
    except Exception:
        return f"<{type(value).__name__}>"


class RoundTripError(Exception):
    """The item at `path` cannot be encoded or decoded unchanged. The caller supplies the label."""

    def __init__(self, problem: str, path: ValuePath = ()) -> None:
        self.problem = problem
        self.path = path

    @classmethod
    def for_value(cls, value: Any, problem: str, path: ValuePath) -> Self:
        """Names the type of `value` too, unless its repr starts with that name."""
        text, type_name = format_value(value), type(value).__name__
        if type_name not in text[: len(type_name) + 1]:
            text = f"the {type_name} {text}"
        return cls(f"is {text}, which {problem}", path)

    def to_payload_error(self, label: str) -> PayloadError:
        if self.path:
            label = f"{label}, at {truncate_line(''.join(self.path).removeprefix('.'))},"
        return PayloadError(f"{label} {self.problem}")
