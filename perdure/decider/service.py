"""The decider role: handles decision tasks and query tasks, and caches recent runs.

A decision task that needs no I/O is handled synchronously as it arrives. One that needs the store,
a payload codec, blob storage or a thread is handled in a background task.
"""

import asyncio
import logging
from collections.abc import Coroutine, Sequence
from contextlib import closing, suppress
from typing import Any

from msgspec.structs import replace

from perdure.decider import archive_check, catalog
from perdure.decider.chunk_sender import ChunkLostError, ChunkSender
from perdure.decider.errors import (
    DecisionTaskError,
    ThreadRequired,
    convert_to_failure,
)
from perdure.decider.event_loop import asyncio_compat
from perdure.decider.failure_log import FailureLog
from perdure.decider.guard.watchdog import DeadlockDetected
from perdure.decider.query_runner import QueryRunner
from perdure.decider.replay import history_loader, verification
from perdure.decider.replay.handlers import StateMutatedError, ValidationResults
from perdure.decider.replay.history_loader import load_history, retry_storage, run_workflow_code
from perdure.decider.replay.interception import NO_APP_INTERCEPTORS, WorkflowChains
from perdure.decider.replay.replayer import Replay
from perdure.decider.sticky_cache import StickyCache
from perdure.shared.builds.announcement import create_announcement
from perdure.shared.builds.catalog import register_build
from perdure.shared.definitions.app import App
from perdure.shared.errors import PayloadError
from perdure.shared.hooks import observers
from perdure.shared.messaging.member import Member
from perdure.shared.payloads.comparison import compute_input_digest
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.protocol import messages, value_types
from perdure.shared.protocol.builds import Announcement, GapPolicy
from perdure.shared.protocol.decisions import (
    AnyDecision,
    CloseDecision,
    ScheduleActivityTask,
    StartChildWorkflowExecution,
)
from perdure.shared.protocol.events import ActivityTaskScheduled, AnyEvent
from perdure.shared.protocol.messages import DecisionTask, DecisionTaskResult, QueryTask
from perdure.shared.protocol.requests import Reply
from perdure.shared.protocol.value_types import DEFAULT_QUEUE, RunSpec, TaskToken
from perdure.shared.runtime import Runtime
from perdure.shared.storage.store_reader import StoreReader
from perdure.shared.store import Store, StoreError
from perdure.shared.transport import Transport

logger = logging.getLogger("perdure")

type Report = DecisionTaskResult | messages.DecisionChunk | messages.DecisionTaskFailure

SLOT_COUNT = 1_024
MAX_CONCURRENT_LOADS = 64
# A run that is being replayed is not counted by the cache, so fewer long ones load at once.
MAX_CONCURRENT_LONG_LOADS = 8
LONG_HISTORY_EVENTS = 1_000
DEADLOCK_PAUSE_S = 0.02


class Decider(Member):
    def __init__(
        self,
        app: App,
        store: Store,
        transport: Transport,
        runtime: Runtime,
        *,
        name: str,
        queues: Sequence[str] = (DEFAULT_QUEUE,),
        payload_processor: PayloadProcessor,
        verify: bool = False,
        announcement: Announcement | None = None,
        find_archived_run: archive_check.FindArchivedRun | None = None,
    ) -> None:
        """With `verify`, decisions are also computed by a full replay, and compared."""
        self._queues = list(dict.fromkeys(queues))
        routes = [
            messages.RouteRegistration(value_types.Route("decision", queue, workflow, version))
            for workflow, version in app.workflows
            for queue in self._list_queues(workflow)
        ]
        super().__init__(
            transport,
            runtime,
            "decider",
            name,
            SLOT_COUNT,
            routes,
            announcement or create_announcement(app),
        )
        self.cache = StickyCache()
        self._workflows = app.workflows
        self._chains = WorkflowChains(app.interceptors)
        self._store = store
        self._reader = StoreReader(store)
        self._payload_processor = payload_processor
        self._verify = verify
        self._find_archived_run = find_archived_run
        self._task_tokens: dict[int, TaskToken] = {}  # of the tasks in the background, by nonce
        self._query_ids: set[str] = set()
        self._background_tasks: dict[asyncio.Task[None], None] = {}
        self._load_semaphore = asyncio.Semaphore(MAX_CONCURRENT_LOADS)
        self._long_load_semaphore = asyncio.Semaphore(MAX_CONCURRENT_LONG_LOADS)
        self._query_runner = QueryRunner(
            self.build,
            self.cache,
            self._reader,
            payload_processor,
            self._load_semaphore,
            self._create_replay,
        )
        self._chunk_sender = ChunkSender(self.channel, runtime.timing.member_timeout_s)
        self._is_paused = False
        self._failure_log = FailureLog()
        self._is_publishing = False

    def _list_queues(self, workflow_type: str) -> list[str]:
        if workflow_type.startswith(catalog.BUILT_IN_PREFIX) and DEFAULT_QUEUE not in self._queues:
            return [*self._queues, DEFAULT_QUEUE]
        return self._queues

    async def start(self) -> None:
        asyncio_compat.install_patches()
        self._loop = asyncio.get_running_loop()
        self._catalog_entries = {
            name: catalog.encode_entry(definition, self._list_queues(name))
            for (name, _), definition in self._workflows.items()
        }
        with suppress(StoreError):  # `resend_pending` retries when a coordinator is discovered
            await self._write_catalog()
        await super().start()

    async def stop(self) -> None:
        self.state = "gone"
        for task in self._background_tasks:
            task.cancel()
        await asyncio.gather(*self._background_tasks, return_exceptions=True)
        self._task_tokens.clear()
        await super().stop()
        self.cache.clear()

    def list_task_tokens(self) -> list[TaskToken]:
        return list(self._task_tokens.values())

    def resend_pending(self, resend_all: bool) -> None:
        """Only republishes the catalog: if a result is lost, its task is dispatched again."""
        if resend_all and not self._is_publishing and self.state != "gone":
            self._is_publishing = True
            self._run_in_background(self._publish_catalog())

    async def _publish_catalog(self) -> None:
        try:
            await retry_storage(self._write_catalog)
        finally:
            self._is_publishing = False

    async def _write_catalog(self) -> None:
        """A client that finds a workflow type can rely on its build being known too."""
        assert self.announcement is not None
        await register_build(self._store, self.announcement, "decider")
        await catalog.publish(self._store, self._catalog_entries)

    def handle_message(self, sender: str, message: messages.AnyMessage) -> None:
        if self.state == "gone":
            return
        if type(message) is DecisionTask and message.task_token.nonce not in self._task_tokens:
            self._handle_decision_task(sender, message)
        elif type(message) is QueryTask and message.query.request_id not in self._query_ids:
            self._query_ids.add(message.query.request_id)
            self._run_in_background(self._handle_query_task(sender, message))
        elif type(message) is messages.DecisionChunkAck:
            self._chunk_sender.handle_ack(message)
        elif type(message) is messages.RunStuck:
            self._failure_log.report_stuck_run(message)

    def _run_in_background(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(coroutine)
        self._background_tasks[task] = None
        task.add_done_callback(self._background_tasks.pop)

    def _create_replay(self, spec: RunSpec, in_thread: bool = False, quiet: bool = False) -> Replay:
        definition = self._workflows.get((spec.name, spec.version))
        if definition is None:
            message = f"decider {self.name} has no workflow {spec.name}"
            raise DecisionTaskError("UnknownWorkflow", message)
        processor = self._payload_processor.get_workflow_processor(spec.name)
        is_built_in = spec.name.startswith(catalog.BUILT_IN_PREFIX)
        chains = NO_APP_INTERCEPTORS if is_built_in else self._chains
        return Replay(definition, processor, quiet, in_thread, self.build, chains)

    # Decision tasks

    def _handle_decision_task(self, sender: str, task: DecisionTask) -> None:
        start_s = self._loop.time() if observers else 0.0
        run_key = task.task_token.workflow_id, task.run_id
        if replay := self.cache.take(run_key, task.last_decision_nonce):
            replay.discard_undecided_events()
        results: ValidationResults = {}
        result = None
        next_event_id = replay.last_event_id + 1 if replay else 1
        has_all_events = task.events and task.events[0].id <= next_event_id
        must_await = self._verify or self._is_paused or (replay and replay.runs_in_thread)
        if replay and has_all_events and replay.decided_event_id < task.events[0].id - 1:
            must_await = True  # It needs the inputs that the task may omit.
        if has_all_events and self._payload_processor.is_passthrough and not must_await:
            try:
                replay = replay or self._create_replay(task.workflow)
                replay.feed_events(task.events)
                result = self._compute_result(replay, task, results)
            except (StateMutatedError, ThreadRequired) as error:
                replay = self._replace_replay(replay, task, error)
            except Exception as error:
                failure = self._build_failure(task, error, replay)
                _close_replay(replay)
                self._send_report(sender, task, failure, start_s, cache_miss=False)
                return
            else:
                if not (self._find_archived_run and archive_check.list_named_starts(task, result)):
                    self._cache_or_close(replay, task, result)
                    self._send_report(sender, task, result, start_s, cache_miss=False)
                    return
        self._task_tokens[task.task_token.nonce] = task.task_token
        self._run_in_background(self._decide_async(sender, task, replay, results, result, start_s))

    def _replace_replay(
        self, replay: Replay | None, task: DecisionTask, error: Exception
    ) -> Replay | None:
        _close_replay(replay)
        needs_thread = isinstance(error, ThreadRequired)
        return self._create_replay(task.workflow, in_thread=True) if needs_thread else None

    async def _decide_async(
        self,
        sender: str,
        task: DecisionTask,
        replay: Replay | None,
        results: ValidationResults,
        result: DecisionTaskResult | None,
        start_s: float,
    ) -> None:
        """If `replay` has already computed `result`, only the archive remains to be read."""
        cache_miss = replay is None and task.last_decision_nonce != 0
        workflow_id = task.task_token.workflow_id
        report: Report
        is_long_load = cache_miss and task.started_event_id > LONG_HISTORY_EVENTS
        try:
            async with self._long_load_semaphore if is_long_load else self._load_semaphore:
                decode = self._payload_processor.decode_payloads
                task.updates = await retry_storage(decode, task.updates, workflow_id)
                previous_event_id = 0
                while replay is None or result is None:
                    replay = replay or self._create_replay(task.workflow)
                    previous_event_id = replay.decided_event_id
                    try:
                        result = await self._load_and_decide(replay, task, results)
                    except (StateMutatedError, ThreadRequired) as error:
                        replay = self._replace_replay(replay, task, error)
                assert replay.execution is not None
                is_due = verification.is_verification_due(previous_event_id, task.started_event_id)
                if self._verify and (is_due or _closes_run(result)):
                    in_thread = bool(replay.runs_in_thread)
                    with closing(self._create_replay(task.workflow, in_thread, quiet=True)) as copy:
                        copy.filled_inputs = replay.execution.buffer.markers
                        replayed = await self._load_and_decide(copy, task, results)
                        verification.require_equal(replay, result.decisions, replayed.decisions)
                if digest_key := replay.execution.digest_key:
                    result.decisions = [_add_input_digest(d, digest_key) for d in result.decisions]
                # The parent reads a closed run's result, so blobs are retained for it too.
                parent = replay.execution.started_event.parent
                reader_ids = [parent.workflow_id] if parent and _closes_run(result) else []
                encode = replay.payload_processor.encode_payloads
                report = await retry_storage(lambda: encode(result, workflow_id, *reader_ids))
            if self._find_archived_run is not None:
                starts = archive_check.list_named_starts(task, report)
                await archive_check.mark_archived_ids(starts, self._find_archived_run)
            if replay.runs_in_thread:
                report = await self._chunk_sender.send_leading_chunks(sender, report)
            self._cache_or_close(replay, task, result)
            replay = None
        except (history_loader.HistoryNotFoundError, ChunkLostError) as error:
            logger.warning("dropped a decision task: %s", error)
            return
        except Exception as error:
            report = self._build_failure(task, error, replay)
            with suppress(PayloadError):  # a failure of the codec itself is sent unencoded
                report = await self._payload_processor.encode_payloads(report, workflow_id)
        finally:
            _close_replay(replay)
            self._task_tokens.pop(task.task_token.nonce, None)
        self._send_report(sender, task, report, start_s, cache_miss)

    async def _load_and_decide(
        self, replay: Replay, task: DecisionTask, results: ValidationResults
    ) -> DecisionTaskResult:
        workflow_id = task.task_token.workflow_id
        # The scheduled and started events of a speculative task are not in the store.
        last_id = task.started_event_id - 2 * task.speculative
        if task.events:
            last_id = min(last_id, task.events[0].id - 1)
        run_key = workflow_id, task.run_id
        decode = self._payload_processor.decode_payloads
        events = await retry_storage(decode, task.events, workflow_id)
        replay.read_late_inputs(events)
        if events and replay.decided_event_id < events[0].id - 1:
            # Replay compares inputs, so the events whose input the task omits come from the store.
            last_id = max([last_id, *(event.id for event in events if _has_omitted_input(event))])
        await retry_storage(load_history, replay, self._reader, run_key, last_id, workflow_id)
        await history_loader.feed_in_chunks(replay, events)
        while self._is_paused:
            await asyncio.sleep(DEADLOCK_PAUSE_S)
        return await run_workflow_code(replay, self._compute_result, replay, task, results)

    def _cache_or_close(
        self, replay: Replay, task: DecisionTask, result: DecisionTaskResult
    ) -> None:
        is_recorded = result.decisions or not task.speculative
        # The gaps of an unrecorded task may come from its updates, which no later task has.
        if replay.invalidated or _closes_run(result) or (result.gaps and not is_recorded):
            replay.close()
            return
        if result.gaps and replay.execution:  # the entry is used only if the result is accepted
            replay.execution.buffer.gaps.clear()
        nonce = task.task_token.nonce if is_recorded else task.last_decision_nonce
        self.cache.put((task.task_token.workflow_id, task.run_id), nonce, replay)

    def _compute_result(
        self, replay: Replay, task: DecisionTask, results: ValidationResults
    ) -> DecisionTaskResult:
        replay.drops_forbidden_fields = task.gap_policy is not GapPolicy.STRICT
        decisions = replay.compute_decisions(
            task.started_event_id, task.time_ms, task.updates, results, task.speculative
        )
        result = DecisionTaskResult(
            task.task_token, decisions, None, replay.take_rejected_signals()
        )
        result.build, result.gaps = self.build, replay.list_gaps()
        result.awaited_handlers = replay.list_awaited_handlers()
        if results:
            result.rejected_updates = {id_: failure for id_, failure in results.items() if failure}
        return result

    def _build_failure(
        self, task: DecisionTask, error: Exception, replay: Replay | None
    ) -> messages.DecisionTaskFailure:
        if isinstance(error, DeadlockDetected) and not self._is_paused:
            # The next task may deadlock too, so member heartbeats and other runs go first.
            self._is_paused = True
            self._loop.call_later(DEADLOCK_PAUSE_S, setattr, self, "_is_paused", False)
        failure = convert_to_failure(error)
        self._failure_log.record_failure(task, error, failure)
        gaps = replay.list_gaps() if replay else ()
        return messages.DecisionTaskFailure(task.task_token, failure, self.build, gaps)

    def _send_report(
        self, sender: str, task: DecisionTask, report: Report, start_s: float, cache_miss: bool
    ) -> None:
        self.channel.send(sender, report)
        for observer in observers:
            elapsed_s = self._loop.time() - start_s
            failed = type(report) is messages.DecisionTaskFailure
            observer.on_decision_task_finished(
                task.workflow.name, elapsed_s, cache_miss=cache_miss, failed=failed
            )

    async def _handle_query_task(self, sender: str, task: QueryTask) -> None:
        try:
            message = await self._query_runner.run_task(task)
        finally:
            self._query_ids.discard(task.query.request_id)
        self.channel.send(task.reply_to if type(message) is Reply else sender, message)


def _has_omitted_input(event: AnyEvent) -> bool:
    """An activity's input is at least an empty array, unless the coordinator omitted it."""
    return type(event) is ActivityTaskScheduled and event.input is None


def _add_input_digest(decision: AnyDecision, key: str) -> AnyDecision:
    if isinstance(decision, ScheduleActivityTask | StartChildWorkflowExecution):
        return replace(decision, input_digest=compute_input_digest(key, decision.input))
    return decision


def _closes_run(result: DecisionTaskResult) -> bool:
    return bool(result.decisions) and isinstance(result.decisions[-1], CloseDecision)


def _close_replay(replay: Replay | None) -> None:
    if replay is not None:
        replay.close()
