"""Processes one batch: loads state, applies inputs, dispatches, and starts a commit."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from perdure.coordinator import lookups, record_loader
from perdure.coordinator.cluster.leases import Leases
from perdure.coordinator.committer import Committer
from perdure.coordinator.inbox import Inbox, must_share_batch
from perdure.coordinator.internal_messages import (
    ExpireRecord,
    IndexInput,
    Input,
    LoadWorkflow,
    TaskLost,
)
from perdure.coordinator.matching.build_loader import BuildLoader
from perdure.coordinator.matching.dispatcher import Dispatcher
from perdure.coordinator.publisher import Publisher
from perdure.coordinator.rules import input_handlers, limiter, signals
from perdure.coordinator.state import loading
from perdure.coordinator.state.batch_context import MAX_BATCH_BYTES, BatchContext
from perdure.coordinator.state.cache import CacheEntry, MutableStateCache
from perdure.coordinator.state.limiter_state import LimiterState
from perdure.coordinator.write_ahead import RoutedInput
from perdure.shared.protocol import keys
from perdure.shared.protocol.messages import DecisionTaskResult, QueryTask, TaskReport
from perdure.shared.protocol.requests import AwaitResult
from perdure.shared.protocol.value_types import TaskToken
from perdure.shared.storage.store_reader import StoreReader
from perdure.shared.store import is_owner_read

logger = logging.getLogger("perdure")

# Batches are small, so that deciders and workers process one while the next is applied. A slower
# store gets larger batches, to amortize each commit.
MIN_BATCH_INPUTS = 128
MAX_BATCH_INPUTS = 1_024
INPUTS_PER_COMMIT_SECOND = 250_000
QUARANTINE_S = 5.0
# The throughput of a slow machine, from which a large batch's lease extension is computed.
DECISIONS_PER_SECOND = 10_000
BYTES_PER_SECOND = 10 * 1024 * 1024


@dataclass(slots=True)
class BatchProcessor:
    reader: StoreReader
    build_loader: BuildLoader
    context: BatchContext
    leases: Leases
    cache: MutableStateCache
    dispatcher: Dispatcher
    committer: Committer
    publisher: Publisher
    inbox: Inbox
    handle_member_message: Callable[[str, Input], None]
    has_undispatched_tasks: bool = False  # the last batch stopped dispatching at its size limit
    _quarantined_ids: set[str] = field(default_factory=set)  # until they are loaded again
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    @property
    def batch_size(self) -> int:
        """The limit on each of inputs, deadlines and loads, so that none starves the others."""
        if self.leases.single_coordinator:  # embedded roles cannot work while a batch is applied
            return MAX_BATCH_INPUTS
        amortizing_count = self.committer.min_commit_s * INPUTS_PER_COMMIT_SECOND
        return max(MIN_BATCH_INPUTS, int(min(amortizing_count, MAX_BATCH_INPUTS)))

    async def run(self, loads: list[IndexInput], renew: bool, resend_before_ms: int) -> None:
        """`renew` renews every lease. Outbox batches sent before `resend_before_ms` are resent."""
        context, cache, get_workflow_id = self.context, self.cache, input_handlers.get_workflow_id
        batch_size, committer = self.batch_size, self.committer
        batch = self.inbox.take_batch(batch_size)
        inputs = [(sender, message, get_workflow_id(message)) for sender, message in batch]
        inputs += [("", load, load.workflow_id) for load in loads]
        if committer.write_ahead.changes:
            inputs = committer.write_ahead.withhold_requests(inputs)
        missing_ids = self._list_missing_ids(inputs)
        if committer.is_writing(missing_ids) or self._needs_uncommitted_records(inputs):
            await committer.flush()
            missing_ids = self._list_missing_ids(inputs)  # a commit can evict
        if missing_ids:
            await self._load_states(missing_ids)
        if build_inputs := self.build_loader.select_inputs(batch):
            await self.build_loader.load(build_inputs)
        context.past_runs.clear()
        if record_inputs := self._select_record_inputs(inputs):
            await record_loader.load_records(self.reader, record_inputs)
        decision_count = sum([len(m.decisions) for _, m in batch if type(m) is DecisionTaskResult])
        if extra_s := decision_count // DECISIONS_PER_SECOND:
            await committer.extend_leases(extra_s)
            renew = True  # which ends the extension
        context.now_ms, context.size_bytes = context.runtime.now_ms(), 0
        self._apply_inputs(inputs)
        self._apply_deadlines(batch_size)
        if resend_before_ms:
            for entry in cache.entries_with_outbox.values():
                cache.touch_entry(entry)
        for entry in cache.touched_entries:
            if type(entry.state) is LimiterState and entry.is_cached:
                limiter.grant_permits(entry.state)
        await committer.write_ahead.select_changes()
        self._dispatch_tasks()
        if context.size_bytes >= 2 * BYTES_PER_SECOND:
            await committer.extend_leases(extra_s + context.size_bytes // BYTES_PER_SECOND)
            renew = True
        await committer.advance(renew, resend_before_ms)
        if context.past_run_lookups:
            await committer.flush()
            await self._look_up_past_runs()

    def _list_missing_ids(self, inputs: list[RoutedInput]) -> list[str]:
        entries = self.cache.entries
        return [key for _, _, key in inputs if key is not None and key not in entries]

    async def _load_states(self, workflow_ids: list[str]) -> None:
        shard_count, shards = self.leases.shard_count, self.leases.shards
        shard_indexes = {
            workflow_id: index
            for workflow_id in workflow_ids
            if (index := keys.compute_shard_index(workflow_id, shard_count)) in shards
        }
        if not shard_indexes:
            return
        now_s = self._loop.time()
        with is_owner_read.set(True):
            loaded = await loading.load_entries(self.reader.store, self.context, shard_indexes)
        for workflow_id in shard_indexes:
            if (entry := loaded.get(workflow_id)) is None:
                self._reload_later(workflow_id)
                continue
            if workflow_id in self._quarantined_ids:
                # If its decision raises again, the changes that led to it must not be lost again.
                self._quarantined_ids.remove(workflow_id)
                entry.state.require_commit_first()
            self.cache.add(entry)
            self.cache.touch_entry(entry)
            self.dispatcher.restore_tasks(entry, now_s)
            # A decider sends its result once, and to the previous owner, which dispatched the task.
            task = entry.state.decision_task
            if task is not None and task.member and not entry.state.semantics.deciders_poll:
                task_token = TaskToken(workflow_id, task.key, task.nonce)
                has_crashed = self.dispatcher.has_crashed_with_owner(task.member, now_s)
                self.inbox.put("", [TaskLost(task_token, has_crashed, has_crashed)])

    def _select_record_inputs(self, inputs: list[RoutedInput]) -> list[record_loader.EntryInput]:
        return [
            (entry, message)
            for _, message, workflow_id in inputs
            if type(message) in record_loader.INPUT_TYPES
            and (entry := self.cache.entries.get(workflow_id or "")) is not None
            and (entry.state.may_have_saved_replies or type(message) is ExpireRecord)
        ]

    def _needs_uncommitted_records(self, inputs: list[RoutedInput]) -> bool:
        has_uncommitted_records = self.committer.has_uncommitted_records
        return any(has_uncommitted_records(e.state) for e, _ in self._select_record_inputs(inputs))

    def _apply_inputs(self, inputs: list[RoutedInput]) -> None:
        context, entries = self.context, self.cache.entries
        for index, (sender, message, workflow_id) in enumerate(inputs):
            if context.size_bytes > MAX_BATCH_BYTES:
                last_sender, last_message, _ = inputs[index - 1]
                if sender != last_sender or not must_share_batch(last_message, message):
                    self.inbox.put_back([remaining[:2] for remaining in inputs[index:]])
                    return
            if workflow_id is None:
                self.handle_member_message(sender, message)
                continue
            entry = entries.get(workflow_id)
            if entry is None:
                continue  # another coordinator owns it, which the sender learns from heartbeats
            if not entry.is_touched:
                self.cache.touch_entry(entry)
            try:
                if type(message) is not DecisionTaskResult and isinstance(message, TaskReport):
                    self.dispatcher.observe_report(sender, message)
                input_handlers.apply_input(entry.state, sender, message)
            except Exception:
                self._quarantine_workflow(entry)

    def _apply_deadlines(self, remaining: int) -> None:
        while remaining > 0 and (entry := self.cache.pop_due_entry()):
            self.cache.touch_entry(entry)
            try:
                remaining -= input_handlers.apply_deadlines(entry.state, remaining) or 1
            except Exception:
                self._quarantine_workflow(entry)

    def _quarantine_workflow(self, entry: CacheEntry) -> None:
        """Discards the unstaged changes to one workflow, so that its error affects no other."""
        workflow_id = entry.state.workflow_id
        logger.exception("could not apply an input to workflow %r; it will be retried", workflow_id)
        self.dispatcher.evict(entry)
        self._quarantined_ids.add(workflow_id)
        self._reload_later(workflow_id)

    def _reload_later(self, workflow_id: str) -> None:
        self._loop.call_later(QUARANTINE_S, self.inbox.put, "", [LoadWorkflow(workflow_id)])

    def _dispatch_tasks(self) -> None:
        """Sends the decision tasks that need no commit, and passes the rest to the committer."""
        context, now_s = self.context, self._loop.time()
        self.has_undispatched_tasks = self.dispatcher.dispatch(now_s)
        if context.early_tasks:
            self.publisher.send_early_tasks(context.early_tasks)
            context.early_tasks.clear()
        entries = self.cache.take_touched_entries()
        for entry in entries:
            state = entry.state
            if state.deferred_inputs and not signals.must_defer_signals(state):
                self.inbox.put_back(state.deferred_inputs)
                state.deferred_inputs = []
        self.committer.add_batch(entries, context.size_bytes, now_s)

    async def _look_up_past_runs(self) -> None:
        requests, self.context.past_run_lookups = self.context.past_run_lookups, []
        for sender, request in requests:
            result = await (
                lookups.resolve_await(self.reader, request)
                if isinstance(request, AwaitResult)
                else lookups.resolve_query(self.reader, sender, request)
            )
            if isinstance(result, AwaitResult):
                self.inbox.put(sender, [result])
            elif isinstance(result, QueryTask):  # the next batch dispatches it
                self.context.query_tasks.append(result)
                self.inbox.put("", [LoadWorkflow(request.workflow_id)])
            else:
                self.publisher.send(sender, result)
