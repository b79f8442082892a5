"""Collects the decisions of each activation. In replay, matches them against the history."""

import asyncio
import itertools
import sys

from perdure.decider.errors import NONDETERMINISM, DecisionTaskError
from perdure.decider.event_loop.loop import BYTES_PER_WORK_UNIT, WorkflowLoop, iter_workflow_frames
from perdure.decider.replay.exception_analysis import abort_cleanup_if_unhandled
from perdure.decider.replay.late_inputs import LateInputs
from perdure.decider.replay.pending_decisions import PendingDecision, describe_step
from perdure.decider.replay.stack import find_waiting_locations
from perdure.decider.replay.step_comparison import Recorder, get_advice
from perdure.decider.replay.step_labels import annotate_new_steps
from perdure.decider.replay.step_matching import (
    StepMatcher,
    StepMismatchError,
    get_locations,
    is_positional_match,
)
from perdure.decider.source_locations import list_user_locations
from perdure.shared.payloads.codec.scope import ReceivedPayloads
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.payloads.signature import Signature
from perdure.shared.protocol.builds import Gap
from perdure.shared.protocol.decisions import (
    AcceptUpdate,
    AnyDecision,
    CompleteUpdate,
    RecordMarker,
)
from perdure.shared.protocol.events import Event, WorkflowUpdateAccepted
from perdure.shared.protocol.limits import MAX_MESSAGE_BYTES, MAX_OPEN_TASKS

type Markers = dict[str, str | None]  # details by marker name

MAX_DECISIONS = 2 * MAX_OPEN_TASKS


class DecisionBuffer:
    def __init__(
        self, loop: WorkflowLoop, payload_processor: PayloadProcessor, thread_threshold_bytes: int
    ) -> None:
        self.loop = loop
        self.payload_processor = payload_processor
        self.history_bytes = 0
        self._sent_bytes = self._largest_sent_bytes = 0
        self.activity_ids = itertools.count(1)
        self.timer_ids = itertools.count(1)
        self.child_ids = itertools.count(1)
        self.unresolved: dict[int, PendingDecision] = {}  # by the id of the recorded event
        self.close_decision: AnyDecision | None = None
        self.recording_build = ""  # the key of the build that decided the batch; "" for 0.1.0
        self.is_same_build = False  # whether that build is the one that is running
        self.gaps: dict[Gap, None] = {}  # in the whole run so far, in order
        self.drops_forbidden_fields = False  # from new payloads; else `extra="forbid"` raises
        self.received = ReceivedPayloads()  # only those whose hints have checks
        self.late_inputs = LateInputs()
        self._thread_threshold_bytes = thread_threshold_bytes
        self.begin_batch(0, None, {})

    def begin_batch(
        self, history_length: int, recorded_events: list[Event] | None, markers: Markers
    ) -> None:
        self.history_length = history_length
        self.recorded_events = recorded_events  # the batch's decisions in replay, otherwise None
        self.markers = markers  # the lookup markers that were recorded, or inputs that were filled
        self.pending_decisions: list[PendingDecision] = []
        self.decisions: list[AnyDecision] = []  # those of `pending_decisions`, and lookup markers
        self._batch_bytes = 0
        self._matched_count = 0  # of the leading steps, which are paired or, if new, annotated

    def add(self, pending: PendingDecision, signature: Signature | None = None) -> None:
        """Drops the decision if the run has ended or is evicted, so its caller never resumes."""
        if self.loop.read_only:
            self.loop.reject_mutation(f"request {describe_step(pending.decision)}")
        if self.loop.evicted:
            return
        if self.close_decision and type(pending.decision) is not CompleteUpdate:
            return
        if (error := sys.exception()) is not None and self.recorded_events is None:
            abort_cleanup_if_unhandled(self.loop, error)
        self.match_and_append(pending, signature)

    def match_and_append(self, pending: PendingDecision, signature: Signature | None) -> None:
        loop, index, events = self.loop, len(self.pending_decisions), self.recorded_events
        if index >= MAX_DECISIONS:
            loop.abort(f"a run can take {MAX_DECISIONS:,} steps without waiting", "LimitExceeded")
        pending.signature = signature
        if pending.has_generated_id:
            pending.task = asyncio.current_task()
        if events is not None:
            if index == self._matched_count < len(events) and is_positional_match(
                events[index], pending, self._get_recorder()
            ):
                self._matched_count += 1
            else:
                pending.task = asyncio.current_task()
                pending.locations = list_user_locations(iter_workflow_frames(sys._getframe()))[::-1]
        elif type(pending.decision) is AcceptUpdate:  # where replay matches the earlier steps
            self._annotate_remaining_steps()
        self.pending_decisions.append(pending)
        self.decisions.append(pending.decision)
        loop.work += 1
        loop.decision_count += 1

    def find_next_update(self) -> WorkflowUpdateAccepted | None:
        """Returns the recorded update that follows the steps so far, once those are matched."""
        events, index = self.recorded_events or (), len(self.pending_decisions)
        if index < len(events) and type(event := events[index]) is WorkflowUpdateAccepted:
            self._match_remaining_steps()
            return event
        return None

    def end_batch(self) -> None:
        """In replay, raises `DecisionTaskError` unless the steps and the events are all paired."""
        if self.recorded_events is not None:
            self._match_remaining_steps()
            if self._matched_count < len(self.recorded_events):  # the run ended before an update
                self._match_remaining_steps(len(self.recorded_events))
        elif len(steps := self.pending_decisions) > 1 or (steps and steps[0].records_variables):
            self._annotate_remaining_steps()
        for pending in self.pending_decisions:
            pending.task = None

    def _annotate_remaining_steps(self) -> None:
        annotate_new_steps(self.pending_decisions[self._matched_count :])
        self._matched_count = len(self.pending_decisions)

    def _match_remaining_steps(self, end: int | None = None) -> None:
        """By default, stops at the next update, because its handler ran after the earlier steps."""
        events, start = self.recorded_events or [], self._matched_count
        if end is None:
            indexes = range(start, len(events))
            end = next(
                (i for i in indexes if type(events[i]) is WorkflowUpdateAccepted), len(events)
            )
        if start == end == len(self.pending_decisions):
            return
        recorder, steps = self._get_recorder(), self.pending_decisions[start:]
        self.loop.work += len(steps)
        try:
            steps = StepMatcher(events[start:end], steps, recorder).match_steps(self.history_length)
        except StepMismatchError as error:
            message, step = f"{error}; {get_advice(recorder)}", error.step
            if failure := step and getattr(step.decision, "failure", None):
                message += f"\n{failure.traceback}"
            locations = get_locations(step) if step else find_waiting_locations(self.loop)
            raise DecisionTaskError(
                NONDETERMINISM, message, locations or [self.loop.default_location]
            ) from None
        self.pending_decisions[start:], self._matched_count = steps, end

    def _get_recorder(self) -> Recorder:
        if self.is_same_build:
            return Recorder.SAME_BUILD
        return Recorder.OTHER_BUILD if self.recording_build else Recorder.RELEASE_0_1

    def record_marker(self, name: str, details: str | None = None) -> None:
        if self.recorded_events is None and not self.loop.evicted:
            self.decisions.append(RecordMarker(name, details))

    def estimate_payload_bytes(self) -> int:
        """Assumes that the run retains all that it received, its open steps' inputs, and one more.

        A conversation that is sent to every step is therefore counted twice, not for each step.
        """
        retained_count = len(self.unresolved) + len(self.pending_decisions) + 1
        released_bytes = self._sent_bytes - retained_count * self._largest_sent_bytes
        return self.history_bytes - max(released_bytes, 0)

    def check_size(self, payload: str, label: str, workflow_type: str = "") -> None:
        """Checks the limit on one payload, and counts `payload` towards the limits on a batch."""
        processor, loop = self.payload_processor, self.loop
        if workflow_type:
            processor = processor.get_workflow_processor(workflow_type)
        processor.check_size(payload, label)
        self._batch_bytes += len(payload)
        self.history_bytes += len(payload)
        self._sent_bytes += len(payload)
        if len(payload) > self._largest_sent_bytes:
            self._largest_sent_bytes = len(payload)
        loop.work += len(payload) // BYTES_PER_WORK_UNIT
        if self._batch_bytes > self._thread_threshold_bytes:
            loop.require_thread()
        if self._batch_bytes > MAX_MESSAGE_BYTES:
            limit = f"{MAX_MESSAGE_BYTES >> 20} MB"
            loop.abort(f"a run can send {limit} without waiting; work in batches", "LimitExceeded")
