"""Builds a coordinator's report of its members and its backlog."""

from collections.abc import Iterable

from msgspec.structs import replace

from perdure.coordinator.cluster.member_registry import MemberRegistry
from perdure.coordinator.cluster.shard import Shard
from perdure.coordinator.matching.dispatcher import Dispatcher
from perdure.shared.protocol import keys
from perdure.shared.protocol.builds import get_ranking, rank_route
from perdure.shared.protocol.messages import Backlog, StatusResponse
from perdure.shared.protocol.value_types import Route


def compute_backlog(dispatcher: Dispatcher, shards: Iterable[Shard]) -> list[Backlog]:
    rows: dict[Route, Backlog] = {}

    def add_waiting(route: Route, count: int, queued_ms: int) -> None:
        plain_route, ranking = rank_route(route, None), get_ranking(route)
        row = rows.setdefault(plain_route, Backlog(plain_route, 0, 0, 0))
        row.waiting += count
        row.oldest_ms = min(row.oldest_ms or queued_ms, queued_ms or row.oldest_ms)
        if ranking and ranking.cause and not dispatcher.get_capacities(dispatcher.get_queue(route)):
            row.incompatible[ranking.cause] = row.incompatible.get(ranking.cause, 0) + count

    for route, queue in dispatcher.queues.items():
        queue.remove_stale_tasks()
        if queue.heap:
            add_waiting(route, len(queue.heap), min(task[2] for task in queue.heap))
    for shard in shards:
        for route, count in shard.evicted_task_counts.items():
            entry = shard.first_evicted_entries.get(route)
            add_waiting(route, count, keys.decode_backlog_entry(entry)[1] if entry else 0)
    for member in dispatcher.registry.members.values():
        for assignment in member.assignments.values():
            rows.setdefault(assignment.route, Backlog(assignment.route, 0, 0, 0)).running += 1
    return list(rows.values())


def build_response(
    request_id: str, registry: MemberRegistry, rows: list[Backlog]
) -> StatusResponse:
    response = StatusResponse(request_id, {}, {}, rows)
    for address, member in registry.members.items():
        if member.heartbeat is not None:
            response.members[address] = replace(member.heartbeat, task_tokens=[])
            response.running[address] = len(member.assignments)
    return response
