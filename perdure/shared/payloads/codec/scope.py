"""What a caller allows while a payload is decoded, and what the decoding found.

A check is a validator whose answer can change while a value is stored: any function of the user's,
or a constraint such as `FutureDatetime`. Checks are identified by name.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from perdure.shared.errors import PayloadError
from perdure.shared.payloads.codec.class_fields import UnknownField, compute_value_digest

# Receives the name of a check that failed and its input. Returns whether to ignore the failure.
type Tolerance = Callable[[str, Any], bool]


def tolerate_all(check: str, value: Any) -> bool:
    return True


class DecodeScope:
    __slots__ = (
        "allows_unregistered",
        "defaulted_keys",
        "drops_unknown",
        "failed_checks",
        "has_checks",
        "has_new_checks",
        "passed_checks",
        "tolerance",
        "unknown",
    )

    def __init__(self, tolerance: Tolerance | None = None, drops_unknown: bool = True) -> None:
        self.tolerance = tolerance
        self.drops_unknown = drops_unknown  # and reports them; otherwise `extra="forbid"` raises
        self.allows_unregistered = False  # an unregistered type is decoded as its stored data
        self.passed_checks: Collection[str] = ()  # by the current value, in its sender
        self.unknown: list[UnknownField] = []
        self.defaulted_keys: set[str] = set()  # of omitted fields whose default is not constant
        self.failed_checks: tuple[str, ...] = ()  # that were tolerated
        self.has_checks = False
        self.has_new_checks = False  # whether a check ran that the sender did not run

    def is_tolerated(self, check: str, value: Any) -> bool:
        if (
            not (self.tolerance and self.tolerance(check, value))
            and check not in self.passed_checks
        ):
            return False
        if check not in self.failed_checks:
            self.failed_checks += (check,)
        return True


class ReceivedPayloads:
    """Lets a received value be sent on, although a check that it once passed now fails.

    Nothing is computed until a check fails. The payloads are then decoded again, newest first, to
    find one in which the same check fails on an equal value.
    """

    __slots__ = ("_failures", "_payloads")

    def __init__(self) -> None:
        self._payloads: list[tuple[Callable[..., Any], str | None]] = []
        self._failures: set[tuple[str, str]] = set()

    def add_payload(self, decode: Callable[..., Any], payload: str | None) -> None:
        """`decode` is the method of `Signature` that accepted `payload`."""
        self._payloads.append((decode, payload))

    def has_failure(self, check: str, value: Any) -> bool:
        """A `Tolerance`."""
        failure = check, compute_value_digest(value)
        for decode, payload in reversed(self._payloads):
            if failure in self._failures:
                break
            with suppress(PayloadError):
                decode(payload, scope=DecodeScope(self._record_failure))
        return failure in self._failures

    def _record_failure(self, check: str, value: Any) -> bool:
        self._failures.add((check, compute_value_digest(value)))
        return True
