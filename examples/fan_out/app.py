"""Fan-out and fan-in: children partition a large job, so that each history stays short.

perdure run examples/fan_out/app.py:count_primes 100000
"""

import asyncio
from math import isqrt

from perdure import activity, workflow

NUMBERS_PER_ACTIVITY = 1_000
NUMBERS_PER_CHILD = 20_000


def split_range(low: int, high: int, size: int) -> list[tuple[int, int]]:
    return [(start, min(start + size, high)) for start in range(low, high, size)]


@activity.define
def count_slice(low: int, high: int) -> int:
    numbers = range(max(low, 2), high)
    return sum(
        all(number % divisor for divisor in range(2, isqrt(number) + 1)) for number in numbers
    )


@workflow.define
async def count_range(low: int, high: int) -> int:
    slices = split_range(low, high, NUMBERS_PER_ACTIVITY)
    return sum(await asyncio.gather(*(count_slice(start, end) for start, end in slices)))


@workflow.define
async def count_primes(below: int) -> int:
    ranges = split_range(0, below, NUMBERS_PER_CHILD)
    children = (workflow.run_child(count_range, low, high) for low, high in ranges)
    return sum(await asyncio.gather(*children))
