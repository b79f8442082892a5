"""Replays histories against code that is not deployed yet. Nothing is written or sent."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from perdure.decider.catalog import BUILT_IN_PREFIX
from perdure.decider.errors import NONDETERMINISM, DecisionTaskError
from perdure.decider.replay.history_loader import feed_in_chunks, load_history
from perdure.decider.replay.interception import WorkflowChains
from perdure.decider.replay.replayer import Replay
from perdure.shared.builds.catalog import load_client_signatures
from perdure.shared.builds.gap_analysis import analyze_report, format_result, list_client_subjects
from perdure.shared.builds.known_builds import KnownBuilds
from perdure.shared.definitions.app import App
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.protocol.builds import Compatibility, Gap
from perdure.shared.protocol.events import AnyEvent, WorkflowExecutionStarted
from perdure.shared.protocol.state import Run
from perdure.shared.protocol.value_types import FailureInfo
from perdure.shared.storage.store_reader import StoreReader

UNDEPLOYED_BUILD = "undeployed/"  # a key that no history has
_STATUSES = {Compatibility.INCOMPATIBLE: "waiting", Compatibility.LOSSY: "lossy"}


class ReplayResult(Struct):
    """`unknown`: the app has no such workflow. `skipped`: it is a built-in or an SWF workflow.

    `waiting`: the run needs another build. `lossy`: it has a field that the app has removed.
    """

    workflow_id: str
    run_id: str
    type: str
    status: Literal["ok", "broken", "unknown", "skipped", "waiting", "lossy"]
    failure: FailureInfo | None = None


async def check_run(
    app: App,
    reader: StoreReader,
    payload_processor: PayloadProcessor,
    run: Run,
    known: KnownBuilds,
    build: str,
) -> ReplayResult:
    """`build` is the key of `app` in `known`. Raises `HistoryNotFoundError` for a deleted run."""
    run_key = run.workflow_id, run.run_id
    feed = partial(load_history, reader=reader, run_key=run_key, last_event_id=run.last_event_id)
    result, gaps = await _check_replay(app, payload_processor, run, feed, run.last_event_ms)
    route = run.get_route()
    subjects = {s for gap in gaps for s in list_client_subjects(known, route, build, gap)}
    await load_client_signatures(reader.store, known, subjects - known.client_signatures.keys())
    analysis = analyze_report(known, route, build, gaps, ())
    if status := _STATUSES.get(analysis.compatibility):
        failure = FailureInfo("IncompatibleBuild", format_result(analysis))
        return replace(result, status=status, failure=failure)
    return result


async def check_history(
    app: App, payload_processor: PayloadProcessor, events: Sequence[AnyEvent]
) -> ReplayResult:
    """The payloads of `events` must be decoded, as those of an exported history are."""
    if not events or not isinstance(started := events[0], WorkflowExecutionStarted):
        raise ValueError("the history does not begin with WorkflowExecutionStarted")
    for expected_id, event in enumerate(events, 1):
        if event.id != expected_id:
            raise ValueError(f"the history has event {event.id} where {expected_id} was expected")

    async def feed(replay: Replay) -> None:
        replay.read_late_inputs(events)
        await feed_in_chunks(replay, list(events))

    return (await _check_replay(app, payload_processor, started, feed, events[-1].time_ms))[0]


async def _check_replay(
    app: App,
    payload_processor: PayloadProcessor,
    run: Run | WorkflowExecutionStarted,
    feed_history: Callable[[Replay], Awaitable[None]],
    time_ms: int,
) -> tuple[ReplayResult, tuple[Gap, ...]]:
    """Also returns the gaps of a run that replays."""
    workflow = run.workflow
    build_result = partial(ReplayResult, run.workflow_id, run.run_id, workflow.name)
    if (
        workflow.domain is not None
        or workflow.activity
        or workflow.name.startswith(BUILT_IN_PREFIX)
    ):
        return build_result("skipped"), ()
    definition = app.workflows.get((workflow.name, workflow.version))
    if definition is None:
        version = f" of version {workflow.version}" if workflow.version else ""
        message = f"the app has no workflow {workflow.name}{version}"
        return build_result("unknown", FailureInfo("UnknownWorkflow", message)), ()
    chains = WorkflowChains(app.interceptors)
    replay = Replay(definition, payload_processor, True, build=UNDEPLOYED_BUILD, chains=chains)
    with closing(replay):
        try:
            await feed_history(replay)
            replay.flush()
            if replay.needs_decision():  # for a stuck run, this is the decision that failed
                replay.compute_decisions(replay.last_event_id, time_ms)
        except DecisionTaskError as error:
            return build_result("broken", error.to_failure_info()), ()
        for gap in replay.list_gaps():
            if gap.kind == "patch" and gap.name:
                message = f"the code lacks the patch {gap.subject!r}, which changed {gap.name}"
                return build_result("broken", FailureInfo(NONDETERMINISM, message)), ()
        return build_result("ok"), replay.list_gaps()
