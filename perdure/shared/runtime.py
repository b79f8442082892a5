"""The wall clock, random generator and intervals, injected into roles so that tests control them.

Durations within a process are measured with the event loop's clock, which is monotonic.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random


def read_wall_clock_ms() -> int:
    return time.time_ns() // 1_000_000


@dataclass(frozen=True, slots=True)
class Timing:
    heartbeat_interval_s: float = 1.0  # for member and coordinator heartbeats, and lease renewal
    member_timeout_s: float = 5.0  # a member that sends nothing for this long has crashed
    discovery_timeout_s: float = 5.0  # the same, for a member known only from stored task tokens
    lease_duration_s: float = 4.0  # a shard's lease expires if its fence is unchanged for this long
    resend_interval_s: float = 2.0
    max_decision_retry_delay_s: float = 60.0  # caps the backoff after a decision task failure


@dataclass(frozen=True, slots=True)
class Runtime:
    now_ms: Callable[[], int] = read_wall_clock_ms
    random: Random = field(default_factory=Random)
    timing: Timing = Timing()

    def generate_id(self) -> str:
        return f"{self.random.getrandbits(96):024x}"

    def generate_nonce(self) -> int:
        return self.random.getrandbits(62) | 1 << 62


def find_running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
