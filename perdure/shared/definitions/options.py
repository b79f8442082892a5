"""Validates user-facing options and converts them to their stored form."""

import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta

from perdure.shared.payloads.qualified_names import get_stored_class_name
from perdure.shared.protocol.limits import MAX_DURATION_MS, check_count, check_name
from perdure.shared.protocol.value_types import LimitPolicy, RetryPolicy

type Duration = float | timedelta


def to_ms(label: str, duration: Duration, *, allow_zero: bool = True) -> int:
    """Validates `duration` and rounds it up to milliseconds, so that no timer fires early."""
    if isinstance(duration, timedelta):
        seconds = duration.total_seconds()
    elif isinstance(duration, int | float) and not isinstance(duration, bool):
        seconds = duration
    else:
        raise TypeError(f"{label} must be seconds or a timedelta, not {duration!r}")
    if not 0 <= seconds <= MAX_DURATION_MS / 1000 or not (seconds or allow_zero):
        lower_bound = "from 0 to" if allow_zero else "above 0 and at most"
        raise ValueError(f"{label} must be {lower_bound} 1,000 years, not {duration!r}")
    # Without round(), floating-point error would turn 1.1 s into 1,101 ms.
    return max(math.ceil(round(seconds * 1000, 4)), int(seconds > 0))


def check_version(version: str) -> str:
    return version if version == "" else check_name("a version", version)


@dataclass(frozen=True, slots=True)
class Retry:
    """An activity's maximum number of attempts, and the backoff between them."""

    attempts: int | None = 10  # None means unlimited
    _: KW_ONLY
    initial: Duration = 1
    backoff: float = 2
    maximum: Duration | None = None  # 60 s, or `initial` if that is longer
    never: type[BaseException] | Iterable[type[BaseException]] = ()
    policy: RetryPolicy = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.attempts is not None:
            check_count("Retry's attempts", self.attempts)
        if not isinstance(self.backoff, int | float) or not 1 <= self.backoff < math.inf:
            raise ValueError(f"Retry's backoff must be 1 or more, not {self.backoff!r}")
        never = tuple(self.never) if isinstance(self.never, Iterable) else (self.never,)
        if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in never):
            raise TypeError(f"Retry's never must be exception classes, not {self.never!r}")
        initial_ms = to_ms("Retry's initial", self.initial)
        if self.maximum is None:
            maximum_ms = max(initial_ms, RetryPolicy().maximum_ms)
        else:
            maximum_ms = to_ms("Retry's maximum", self.maximum)
        policy = RetryPolicy(
            self.attempts,
            min(initial_ms, maximum_ms),
            float(self.backoff),
            maximum_ms,
            tuple(sorted(map(get_stored_class_name, never))),
        )
        object.__setattr__(self, "never", never)
        object.__setattr__(self, "policy", policy)


@dataclass(frozen=True, slots=True)
class Limit:
    """A concurrency or rate limit that all tasks with this key share, across all workers."""

    key: str
    concurrency: int | None = None  # maximum number of running attempts
    rate: int | None = None  # maximum number of starts in any period of length `per`
    per: Duration = 1
    policy: LimitPolicy = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_name("a Limit's key", self.key)
        if self.concurrency is None and self.rate is None:
            raise ValueError(f"the Limit {self.key!r} needs a concurrency, a rate or both")
        for label, count in (("concurrency", self.concurrency), ("rate", self.rate)):
            if count is not None:
                check_count(f"a Limit's {label}", count)
        per_ms = to_ms("a Limit's per", self.per, allow_zero=False)
        policy = LimitPolicy(self.key, self.concurrency, self.rate, per_ms)
        object.__setattr__(self, "policy", policy)
