"""Keeps recent samples of each Redis master's memory usage, and extrapolates them.

A sample's time is the master's uptime, so no other clock is involved.
"""

from typing import NamedTuple

import msgspec

from perdure.shared.protocol.keys import MEMORY_SAMPLES_KEY
from perdure.shared.storage.stores.redis_health import MAX_MEMORY_USAGE
from perdure.shared.storage.stores.redis_node import parse_info
from perdure.shared.storage.stores.redis_topology import RedisTopology
from perdure.shared.store import Store

MIN_PERIOD_S = 60
MAX_PERIOD_S = 3_600


class Sample(NamedTuple):
    uptime_s: int
    used_bytes: int
    limit_bytes: int  # at which new runs are rejected, or else the machine's memory; 0 if unknown


class Forecast(NamedTuple):
    node_name: str
    latest: Sample
    period_s: int
    growth_bytes: int  # during the period

    @property
    def remaining_s(self) -> float | None:
        if self.growth_bytes <= 0 or not self.latest.limit_bytes:
            return None
        free_bytes = max(0, self.latest.limit_bytes - self.latest.used_bytes)
        return free_bytes * self.period_s / self.growth_bytes


_decode_samples = msgspec.json.Decoder(dict[str, list[Sample]]).decode


async def record_samples(store: Store, topology: RedisTopology) -> None:
    stored = (await store.catalog(MEMORY_SAMPLES_KEY)).get(MEMORY_SAMPLES_KEY)
    samples = msgspec.json.encode(await _add_current_samples(stored, topology))
    await store.swap(MEMORY_SAMPLES_KEY, MEMORY_SAMPLES_KEY, stored, samples)


async def compute_forecasts(store: Store, topology: RedisTopology) -> list[Forecast]:
    """Omits a master whose samples span less than `MIN_PERIOD_S`."""
    stored = (await store.catalog(MEMORY_SAMPLES_KEY)).get(MEMORY_SAMPLES_KEY)
    forecasts = []
    for name, samples in (await _add_current_samples(stored, topology)).items():
        first, last = samples[0], samples[-1]
        if (period_s := last.uptime_s - first.uptime_s) >= MIN_PERIOD_S:
            forecasts.append(Forecast(name, last, period_s, last.used_bytes - first.used_bytes))
    return forecasts


async def _add_current_samples(
    stored: bytes | None, topology: RedisTopology
) -> dict[str, list[Sample]]:
    """Drops the samples that are too old, or from before a restart."""
    earlier, samples = _decode_samples(stored or b"{}"), {}
    for node, [reply] in await topology.execute_on_masters([("INFO",)]):
        info = parse_info(reply)
        if "used_memory" not in info:  # the ACL denies INFO
            continue
        uptime_s = int(info.get("uptime_in_seconds", 0))
        used_bytes = int(info["used_memory"]) - int(info.get("mem_not_counted_for_evict", 0))
        max_bytes = int(MAX_MEMORY_USAGE * int(info.get("maxmemory", 0)))
        current = Sample(uptime_s, used_bytes, max_bytes or int(info.get("total_system_memory", 0)))
        recent = (
            s for s in earlier.get(node.name, ()) if 0 < uptime_s - s.uptime_s <= MAX_PERIOD_S
        )
        samples[node.name] = [*recent, current]
    return samples
