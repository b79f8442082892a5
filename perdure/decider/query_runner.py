"""Answers query tasks from the sticky cache, or from a replay of the stored history."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from perdure.decider.errors import DecisionTaskError, ThreadRequired, convert_to_failure
from perdure.decider.replay import history_loader
from perdure.decider.replay.history_loader import load_history, retry_storage, run_workflow_code
from perdure.decider.replay.replayer import Replay
from perdure.decider.sticky_cache import StickyCache
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.protocol.builds import GapPolicy
from perdure.shared.protocol.messages import QueryTask, QueryTaskReturned
from perdure.shared.protocol.requests import ErrorCode, Query, Reply
from perdure.shared.protocol.value_types import FailureInfo, Outcome, RunSpec, Status
from perdure.shared.storage.store_reader import StoreReader


@dataclass(slots=True)
class QueryRunner:
    build: str
    cache: StickyCache
    reader: StoreReader
    payload_processor: PayloadProcessor
    load_semaphore: asyncio.Semaphore
    create_replay: Callable[[RunSpec, bool], Replay]

    async def run_task(self, task: QueryTask) -> Reply | QueryTaskReturned:
        """Returns the task instead of a reply if another build, or a decision, must come first."""
        query, processor = task.query, self.payload_processor
        reply = Reply(query.request_id, task.run_id)
        try:
            decoded = await retry_storage(processor.decode_payloads, query)
            outcome, returned = await self._run_query(task, decoded)
            has_report = returned.gaps or returned.has_failed
            if returned.needs_decision or (has_report and task.gap_policy is GapPolicy.REPORT):
                return returned
            if isinstance(outcome, FailureInfo):
                reply.error_code, reply.failure = ErrorCode.REJECTED, outcome
            else:
                reply.outcome = Outcome(Status.COMPLETED, outcome)
            return await retry_storage(processor.encode_payloads, reply, query.workflow_id)
        except history_loader.HistoryNotFoundError as error:
            code, failure = ErrorCode.NOT_FOUND, FailureInfo("NotFound", str(error))
        except Exception as error:
            code, failure = ErrorCode.REJECTED, convert_to_failure(error)
        return Reply(query.request_id, task.run_id, None, code, failure)

    async def _run_query(
        self, task: QueryTask, query: Query, in_thread: bool = False
    ) -> tuple[str | FailureInfo, QueryTaskReturned]:
        run_key, nonce = (task.query.workflow_id, task.run_id), task.last_decision_nonce
        replay = self.cache.take(run_key, nonce) or self.create_replay(task.workflow, in_thread)
        is_reusable = False
        try:
            if replay.execution is None:
                async with self.load_semaphore:
                    last_id = task.last_event_id
                    await retry_storage(load_history, replay, self.reader, run_key, last_id)
                await run_workflow_code(replay, replay.flush)
            replay.drops_forbidden_fields = task.gap_policy is not GapPolicy.STRICT
            with replay.isolate_gaps():
                outcome = replay.run_query(query.name, query.input, query.context)
                gaps = replay.list_gaps()
            is_reusable = replay.execution is not None and not replay.invalidated
            needs_decision = task.may_request_decision and replay.has_unrecorded_inputs()
            return outcome, QueryTaskReturned(task, self.build, gaps, False, needs_decision)
        except ThreadRequired:
            return await self._run_query(task, query, in_thread=True)
        except DecisionTaskError as error:
            returned = QueryTaskReturned(task, self.build, replay.list_gaps(), True)
            return error.to_failure_info(), returned
        finally:
            if is_reusable and run_key not in self.cache:  # an entry added meanwhile is newer
                self.cache.put(run_key, nonce, replay)
            else:
                replay.close()
