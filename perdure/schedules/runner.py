"""The built-in workflow that runs a schedule.

Each run processes the fire times in its input. The time zone database is read only in the decision
that continues as new, so an update of that database cannot break the replay of an open run.
"""

import asyncio
from contextlib import suppress
from datetime import datetime
from typing import Any

import msgspec

from perdure import workflow
from perdure.shared.definitions import WorkflowDefinition
from perdure.shared.errors import ChildError, Failure, PayloadError
from perdure.shared.payloads.signature import Signature
from perdure.shared.protocol.value_types import RunSpec
from perdure.shared.schedules import fire_times, records
from perdure.shared.schedules.records import MAX_PENDING_FIRINGS, Schedule, State, build_firing_id

MAX_RECENT_RUNS = 10


class RawArgumentSignature(Signature):
    """Passes the client's encoded arguments through, since the decider may lack their classes."""

    def __init__(self, schedule: Schedule) -> None:
        super().__init__(schedule.workflow, lambda: None)
        self._input = schedule.input

    def encode_arguments(self, *_: Any, **__: Any) -> str:
        return self._input


@workflow.define(name=records.WORKFLOW_TYPE)
class ScheduleWorkflow:
    def __init__(self, state: dict[str, Any]) -> None:
        self.state = msgspec.convert(state, State)
        self.needs_plan = not self.state.planned and not self.state.ended
        if self.state.running:
            self._watch_run(workflow.handle(self.state.running))

    async def run(self, _state: dict[str, Any]) -> None:
        state = self.state
        while not (self.needs_plan or workflow.info().continue_as_new_advised):
            if self._can_start():
                time = (state.queued or state.backlog).pop(0)
                await self._start_run(build_firing_id(state.schedule.name, time))
            elif state.paused or state.ended or self._get_capacity() <= 0:
                await workflow.wait_until(self._has_work)
            elif state.planned:
                await self._process_firing(state.planned[0])
            else:
                break
        await workflow.wait_until(workflow.handlers_finished)
        fire_times.update_plan(state, workflow.now())
        workflow.continue_as_new(msgspec.to_builtins(state), queue=state.schedule.queue)

    def _get_capacity(self) -> int:
        return MAX_PENDING_FIRINGS - len(self.state.queued) - len(self.state.backlog)

    def _would_overlap(self) -> bool:
        return self.state.running is not None and self.state.schedule.overlap != "allow"

    def _can_start(self) -> bool:
        has_pending = bool(self.state.queued or self.state.backlog)
        return has_pending and not self.state.paused and not self._would_overlap()

    def _has_work(self) -> bool:
        return self.needs_plan or self._can_start()

    async def _process_firing(self, time: datetime) -> None:
        """Waits until the fire time `time`, or processes it if it is due."""
        state, now = self.state, workflow.now()
        is_late = now - time > state.schedule.grace
        if now < time:
            with suppress(TimeoutError):
                await workflow.wait_until(self._has_work, timeout=time - now)
        elif is_late and state.schedule.missed != "all":
            self.needs_plan = True
        else:
            state.cursor = state.planned.pop(0)
            if is_late:
                state.backlog.append(time)
            else:
                await self._apply_overlap_policy(time)

    async def _apply_overlap_policy(self, time: datetime) -> None:
        state = self.state
        if self._would_overlap() and state.schedule.overlap == "skip":
            state.skipped += 1
        elif state.running and state.schedule.overlap == "replace":
            state.skipped += len(state.queued)
            state.queued = [time]
            with suppress(ChildError):  # the run has just closed
                await workflow.handle(state.running).cancel()
        else:
            state.queued.append(time)

    async def _start_run(self, workflow_id: str) -> None:
        state, schedule = self.state, self.state.schedule
        spec = RunSpec(schedule.workflow, schedule.version)
        target: Any = WorkflowDefinition(spec, RawArgumentSignature(schedule))
        state.running = workflow_id
        try:
            run = await workflow.start_child(
                target,
                id=workflow_id,
                on_parent_close="abandon",
                queue=schedule.queue,
                timeout=schedule.timeout,
                priority=schedule.priority,
                tags=(records.TAG_PREFIX + schedule.name, *schedule.tags),
            )
        except ChildError:  # the id is in use, so this firing already has a run
            run = workflow.handle(workflow_id)
            state.skipped += 1
        else:
            state.started += 1
            state.recent = [*state.recent, workflow_id][-MAX_RECENT_RUNS:]
        self._watch_run(run)

    def _watch_run(self, run: workflow.Handle[Any]) -> None:
        async def wait_for_close() -> None:
            with suppress(ChildError, PayloadError):
                await run.result()
            if self.state.running == run.id:
                self.state.running = None

        self._watch_task = asyncio.create_task(wait_for_close())

    def _reset_cursor(self) -> None:
        """Discards the plan, so that no firing before now counts as missed."""
        self.state.cursor, self.state.planned = workflow.now(), []

    @workflow.query(name="snapshot")
    def snapshot(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self.state))

    @workflow.update(name="set_paused")
    def set_paused(self, paused: bool) -> None:
        if paused != self.state.paused:
            self.state.paused, self.needs_plan = paused, True
            self._reset_cursor()

    @workflow.update(name="replace")
    def replace(self, revision: int, schedule: dict[str, Any]) -> bool:
        """Returns False, and changes nothing, if `revision` is not the current one."""
        if revision != self.state.revision:
            return False
        old, new = self.state.schedule, msgspec.convert(schedule, Schedule)
        if fire_times.get_timing(old) != fire_times.get_timing(new):
            self._reset_cursor()
        self.state.schedule, self.state.revision, self.needs_plan = new, revision + 1, True
        return True

    @workflow.update(name="trigger")
    async def trigger(self, force: bool) -> str:
        planned_id = build_firing_id(self.state.schedule.name, workflow.now())
        workflow_id = f"{planned_id}+manual-{workflow.uuid().hex[:8]}"
        await self._start_run(workflow_id)
        return workflow_id

    @trigger.validator
    def _validate_trigger(self, force: bool) -> None:
        if self._would_overlap() and not force:
            raise Failure(f"{self.state.running} is still open; force the trigger to overlap it")

    @workflow.update(name="backfill")
    def backfill(self, times: list[datetime]) -> None:
        self.state.backlog += times

    @backfill.validator
    def _validate_backfill(self, times: list[datetime]) -> None:
        if len(times) > self._get_capacity():
            raise Failure(f"a schedule can have at most {MAX_PENDING_FIRINGS:,} pending firings")
