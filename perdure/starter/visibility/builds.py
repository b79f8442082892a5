"""Lists the builds, each with the open runs that would wait or be stuck without it."""

import asyncio
from collections import Counter

from perdure.shared.builds.catalog import load_builds
from perdure.shared.builds.gap_analysis import is_incompatible
from perdure.shared.builds.known_builds import KnownBuilds
from perdure.shared.protocol.builds import CompatibilityResult, SignatureKey, get_build_id
from perdure.shared.protocol.requests import ErrorCode, Query
from perdure.shared.protocol.state import OpenActivity, OpenDecision, Run
from perdure.shared.protocol.value_types import OPEN_STATUSES, Route
from perdure.starter.records import BuildInfo
from perdure.starter.rpc.session import Session
from perdure.starter.visibility.cluster_status import ClusterStatus
from perdure.starter.visibility.listing import build_run_filter, scan_runs

STACK_QUERY = "__stack__"
MAX_CONCURRENT_RUNS = 32


async def list_builds(session: Session) -> list[BuildInfo]:
    cluster, known = ClusterStatus(await session.rpc_client.request_status()), KnownBuilds()
    await load_builds(session.reader.store, known)
    run_counts, slots = Counter[str](), asyncio.Semaphore(MAX_CONCURRENT_RUNS)

    async def count_run(run: Run) -> None:
        try:
            run_counts.update(await _find_required_builds(session, cluster, known, run))
        finally:
            slots.release()

    try:
        async with asyncio.TaskGroup() as group:
            async for run in scan_runs(session.reader, build_run_filter(status=OPEN_STATUSES)):
                await slots.acquire()
                group.create_task(count_run(run))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    members = [member for member in cluster.list_workers() if member.role != "swf"]
    numbers = {get_build_id(key): number for key, number in known.numbers.items()}
    ids = {*run_counts, *(member.build_id for member in members)}
    return [
        BuildInfo(id, [member for member in members if member.build_id == id], run_counts[id])
        for id in sorted(ids, key=lambda id: (numbers.get(id, -1), id), reverse=True)
    ]


async def _find_required_builds(
    session: Session, cluster: ClusterStatus, known: KnownBuilds, run: Run
) -> set[str]:
    """Returns the id of each build that is the only one able to take some task of the run."""
    current, items = await session.reader.get_state(run.workflow_id)
    if current is None or current.status not in OPEN_STATUSES:
        return set()
    run, required = current, set()
    for item in items:
        if type(item) is OpenActivity:
            route = run.get_route(item)
            builds = cluster.list_able_builds(route, item.build_results)
            ids = set(
                map(get_build_id, builds or _list_awaited_build(known, route, item.build_results))
            )
            required |= ids if len(ids) == 1 else set()
    if run.workflow.domain is not None or run.workflow.activity is not None:
        return required
    build_results = next((item.build_results for item in items if type(item) is OpenDecision), ())
    builds = cluster.list_able_builds(run.get_route(), build_results)
    # The build that made the last decision can replay the run. Any other is asked to try.
    if run.build is not None and {get_build_id(build) for build in builds} != {
        get_build_id(run.build)
    }:
        builds = [b for b in builds if b == run.build or await _can_replay(session, run, b)]
    if not builds and run.build is not None and not is_incompatible(build_results, run.build):
        builds = [run.build]
    ids = set(
        map(get_build_id, builds or _list_awaited_build(known, run.get_route(), build_results))
    )
    return required | ids if len(ids) == 1 else required


def _list_awaited_build(
    known: KnownBuilds, route: Route, build_results: tuple[CompatibilityResult, ...]
) -> list[str]:
    """Returns the newest build that defines `route`, if it is newer than those that rejected it."""
    key = SignatureKey(
        "activity" if route.kind == "activity" else "workflow", route.name, route.version
    )
    builds = [build for build, manifest in known.manifests.items() if key in manifest.signatures]
    newest = sorted(builds, key=known.ages.__getitem__)[-1:]
    has_rejection = any(is_incompatible(build_results, build) for build in builds)
    return [
        build for build in newest if has_rejection and not is_incompatible(build_results, build)
    ]


async def _can_replay(session: Session, run: Run, build: str) -> bool:
    query = Query(session.generate_id(), run.workflow_id, STACK_QUERY, "[]", build=build)
    reply = await session.rpc_client.send_request(query)
    return reply.error_code not in (ErrorCode.REJECTED, ErrorCode.STUCK)
