"""Commits the changes of batches in the background, and then publishes their messages.

One commit is in flight at a time, and later batches are applied meanwhile. A changed workflow is:

| stage     | meaning                                                                            |
| deferred  | Its decider has a task, so the changes wait briefly to share the decision's commit |
| ready     | It joins the next commit, which begins as soon as none is in flight                |
| ahead     | Its change is very large, so `WriteAhead` first writes the events in small commits |
| in flight | Its changes were converted to writes, and new changes accumulate separately        |

Memory is therefore ahead of the store, and the batch loop calls `flush` before it reads anything
that a pending commit changes. Only the batch loop calls these methods, so a commit never begins in
the middle of a batch. The background task only writes and sends.
"""

import asyncio
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from perdure.coordinator.batch_trigger import BatchTrigger
from perdure.coordinator.cluster.leases import Leases
from perdure.coordinator.matching.dispatcher import Dispatcher
from perdure.coordinator.publisher import Publisher
from perdure.coordinator.state import feed_staging, staging
from perdure.coordinator.state.batch_context import MAX_BATCH_BYTES
from perdure.coordinator.state.cache import CacheEntry
from perdure.coordinator.state.commit_compressor import CommitCompressor
from perdure.coordinator.state.mutable_state import MutableState
from perdure.coordinator.state.pending_changes import PendingChanges
from perdure.coordinator.write_ahead import WriteAhead, stage_truncations
from perdure.shared.hooks import observers
from perdure.shared.protocol.messages import OutboxAck, OutboxBatch
from perdure.shared.store import Commit, Store

MAX_DEFERRAL_S = 0.02
MAX_READY_WORKFLOWS = 1_024  # with more, the batch loop waits for the commit in flight


@dataclass(slots=True)
class StagedCommit:
    """The writes of one round trip to the store, and what is sent once they are durable."""

    commits: dict[int, Commit] = field(default_factory=dict)  # by shard
    # By workflow id: its shard, its state, and the changes that the writes contain.
    workflows: dict[str, tuple[int, MutableState, PendingChanges]] = field(default_factory=dict)
    outbox_batches: list[tuple[int, OutboxBatch]] = field(default_factory=list)  # with the shard


@dataclass(slots=True)
class Committer:
    store: Store
    compressor: CommitCompressor
    write_ahead: WriteAhead
    leases: Leases
    dispatcher: Dispatcher
    publisher: Publisher
    trigger: BatchTrigger
    drop_fenced_shards: Callable[[list[int]], None]
    min_commit_s: float = math.inf
    _deferred: dict[CacheEntry, float] = field(default_factory=dict)  # with the time it is due
    _ready: dict[CacheEntry, None] = field(default_factory=dict)
    _ready_since_s: float = math.inf
    _unstaged_bytes: int = 0
    _in_flight: StagedCommit = field(default_factory=StagedCommit)
    _task: asyncio.Task[list[int]] | None = None  # returns the shards whose fences rejected it
    _timer: asyncio.TimerHandle | None = None
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    @property
    def is_idle(self) -> bool:
        is_writing = self.write_ahead.changes or (self._task and not self._task.done())
        return not (self._deferred or self._ready or is_writing)

    def is_writing(self, workflow_ids: Iterable[str]) -> bool:
        return not self._in_flight.workflows.keys().isdisjoint(workflow_ids)

    def has_uncommitted_records(self, state: MutableState) -> bool:
        """Whether the store's deduplication records or past runs of the workflow are outdated."""
        staged = self._in_flight.workflows.get(state.workflow_id)
        return state.changes.has_records or (staged is not None and staged[2].has_records)

    def add_batch(self, entries: list[CacheEntry], size_bytes: int, dispatched_s: float) -> None:
        deferred, ready, due_s = self._deferred, self._ready, self._loop.time() + MAX_DEFERRAL_S
        for entry in entries:
            if entry in ready:
                continue
            if _can_defer(entry.state):
                deferred.setdefault(entry, due_s)
            else:
                deferred.pop(entry, None)
                ready[entry] = None
        self._unstaged_bytes += size_bytes
        if ready and dispatched_s < self._ready_since_s:
            self._ready_since_s, registry = dispatched_s, self.dispatcher.registry
            registry.unsent_since_s = min(registry.unsent_since_s, dispatched_s)
        for change in self.write_ahead.changes.values():
            deferred.pop(change.entry, None)
            ready.pop(change.entry, None)

    async def advance(self, renew: bool = False, resend_before_ms: int = 0) -> None:
        """Begins the next commit if it can, and waits for the one in flight only if it must.

        `renew` renews every lease. Outbox batches sent before `resend_before_ms` are resent.
        """
        includes_deferred = renew or resend_before_ms or self._unstaged_bytes > MAX_BATCH_BYTES
        must_begin = includes_deferred or len(self._ready) > MAX_READY_WORKFLOWS
        if self._task is not None and (must_begin or self._task.done()):
            await self._wait_for_commit()
        if self._deferred:
            self._end_deferrals(math.inf if includes_deferred else self._loop.time())
        if self._task is None and (self._ready or renew or self.write_ahead.changes):
            commits = self._build_renewals() if renew else {}
            self._begin_commit(self._stage_ready_entries(commits, resend_before_ms))

    async def flush(self, include_deferred: bool = False) -> None:
        """Returns once every change that is not deferred or written ahead is in the store."""
        if include_deferred:
            self._end_deferrals(math.inf)
        await self._wait_for_commit()
        await self.advance()
        await self._wait_for_commit()

    async def commit_writes(self, commits: dict[int, Commit]) -> None:
        """Begins a commit of the ready changes and of `commits`, whose fences it fills in."""
        await self._wait_for_commit()
        owned = {index: commit for index, commit in commits.items() if index in self.leases.shards}
        for index, commit in owned.items():
            fences = self.leases.shards[index].begin_commit(self.leases.address)
            commit.expected, commit.fence = fences.expected, fences.fence
        self._begin_commit(self._stage_ready_entries(owned))

    async def extend_leases(self, extra_s: int) -> None:
        """Extends every lease by `extra_s` until its next commit, for a large batch."""
        await self._wait_for_commit()
        self._begin_commit(StagedCommit(self._build_renewals(extra_s)))
        await self._wait_for_commit()

    async def discard_changes(self) -> None:
        """Call after an error, before dropping every shard."""
        with suppress(Exception):
            await self._wait_for_commit()
        self._deferred.clear()
        self._ready.clear()
        self._in_flight = StagedCommit()
        self._ready_since_s = self.dispatcher.registry.unsent_since_s = math.inf

    async def _wait_for_commit(self) -> None:
        """Raises the error of a commit whose outcome is unknown."""
        task, self._task = self._task, None
        if task is not None and (fenced := await task):
            self.drop_fenced_shards(fenced)

    def _end_deferrals(self, now_s: float) -> None:
        """Makes the entries that are due by `now_s` ready, and sets a timer for the next one."""
        due_entries = []
        for entry, due_s in self._deferred.items():
            if due_s > now_s:
                self._timer = self._timer or self._loop.call_at(due_s, self._handle_timer)
                break
            due_entries.append(entry)
        for entry in due_entries:
            del self._deferred[entry]
            self._ready[entry] = None

    def _handle_timer(self) -> None:
        self._timer = None
        if self._deferred:
            self.trigger.request_batch()

    def _build_renewals(self, extra_s: int = 0) -> dict[int, Commit]:
        address, shards = self.leases.address, self.leases.shards
        return {index: shard.begin_commit(address, extra_s) for index, shard in shards.items()}

    def _stage_ready_entries(
        self, commits: dict[int, Commit], resend_before_ms: int = 0
    ) -> StagedCommit:
        cache, shards, address = self.dispatcher.cache, self.leases.shards, self.leases.address
        write_ahead = self.write_ahead
        if written_change := write_ahead.changes and write_ahead.take_written_change():
            self._ready[written_change.entry] = None
        staged, ready, victims = StagedCommit(commits), self._ready, self._select_victims()
        self._ready, self._unstaged_bytes = {}, 0
        if not write_ahead.changes:
            self._ready_since_s = math.inf
        else:
            change = next(iter(write_ahead.changes.values()))
            index = change.shard.index
            commits[index] = commits.get(index) or shards[index].begin_commit(address)
            change.stage_next_events(commits[index])
        for entry in (*ready, *[victim for victim in victims if victim.state.queued_count]):
            if not entry.is_cached:  # it was quarantined, or its shard was dropped
                continue
            state, index = entry.state, entry.shard_index
            commit = commits.get(index)
            if commit is None:
                commit = commits[index] = shards[index].begin_commit(address)
            staging.stage_entry(entry, shards[index], commit, is_evicting=entry not in ready)
            staged.workflows[state.workflow_id] = index, state, state.changes
            state.changes = PendingChanges()
            if state.outbox.entries:
                now_ms, sizes = state.context.now_ms, entry.field_sizes
                is_stopping = state.has_awaited_attempts()
                batches = state.outbox.take_batches(now_ms, resend_before_ms, sizes, is_stopping)
                staged.outbox_batches += [(index, batch) for batch in batches]
            cache.update_after_staging(entry)
            if not (state.is_open or state.items or entry.is_pinned):
                self.dispatcher.evict(entry)
        if written_change:
            written_change.omit_written_events(commits[written_change.shard.index])
        for index, commit in commits.items():
            shard = shards[index]
            if shard.truncations:
                stage_truncations(shard, commit)
            if shard.changed_count_routes:
                staging.stage_evicted_task_counts(shard, commit)
            if shard.feed_ticks or shard.feed:
                feed_staging.stage_feed(shard, commit, staged.workflows.values())
        for entry in victims:
            self._evict_victim(entry)
        return staged

    def _select_victims(self) -> list[CacheEntry]:
        """A deferred entry has a dispatched task, which pins it."""
        cache = self.dispatcher.cache
        if cache.weight <= cache.capacity:
            return []
        # A workflow at the head of a queue would be reloaded at once, in an endless loop.
        retained_ids = {workflow_id for _, _, workflow_id in self.dispatcher.list_heads()}
        retained_ids.update(entry.state.workflow_id for entry in self._ready)
        retained_ids.update(self.write_ahead.changes)
        return cache.select_victims(64 + 2 * len(self._ready), retained_ids)

    def _evict_victim(self, entry: CacheEntry) -> None:
        self.dispatcher.evict(entry)
        shard, due_ms = self.leases.shards[entry.shard_index], entry.state.header.due_ms
        if 0 < due_ms < shard.due_ms:
            shard.due_ms = due_ms
        if 0 < due_ms <= entry.state.context.now_ms:  # the scan may have passed its due entry
            shard.due_cursor = None

    def _begin_commit(self, staged: StagedCommit) -> None:
        self._in_flight = staged
        coroutine = self._write_and_publish(staged)
        self._task = asyncio.Task(coroutine, loop=self._loop, eager_start=True)

    async def _write_and_publish(self, staged: StagedCommit) -> list[int]:
        publisher, ticks = self.publisher, self.publisher.router.ticks
        try:
            fenced = await self._write_commits(list(staged.commits.values()))
            for index, state, changes in staged.workflows.values():
                if index not in fenced:
                    state.record_commit(changes)
                    publisher.publish(state.workflow_id, changes)
            for index, batch in staged.outbox_batches:
                if index not in fenced:
                    publisher.send_outbox_batch(batch, ticks)
            publisher.flush()
        except Exception:
            self.trigger.request_batch()
            raise
        self._in_flight = StagedCommit()
        self.dispatcher.registry.unsent_since_s = self._ready_since_s
        has_changes = self._ready or self.write_ahead.changes
        if fenced or has_changes or self.trigger.on_idle is not None:
            self.trigger.request_batch()
        return fenced

    async def _write_commits(self, commits: list[Commit]) -> list[int]:
        if not commits:
            return []
        await self.compressor.compress_commits(commits)
        start_s = self._loop.time()
        results = await self.store.commit(commits)
        duration_s = self._loop.time() - start_s
        self.min_commit_s = min(self.min_commit_s, duration_s)
        for observer in observers:
            observer.on_commit(duration_s)
        fenced = []
        for index, commit in enumerate(commits):
            if results[index]:
                self.leases.record_commit(self.leases.shards[commit.shard])
            else:
                fenced.append(commit.shard)
        return fenced


def _can_defer(state: MutableState) -> bool:
    """Whether a decision is about to arrive, and no caller, member or read waits for the changes.

    The traffic between outboxes can wait, so a short child starts and ends in one commit.
    """
    task, changes = state.decision_task, state.changes
    if task is None or not task.member or state.semantics.deciders_poll or state.must_commit_first:
        return False
    if changes.messages and any(type(message) is not OutboxAck for _, message in changes.messages):
        return False
    return not (changes.has_records or state.header.evicted_backlogs)
