"""Builds a history one batch at a time, for tests that give events and assert decisions.

With `verify`, each batch is decided twice: by the cached replay, and by a full replay.
"""

import json
from contextlib import closing

from msgspec.structs import asdict

from perdure.decider.errors import DecisionTaskError
from perdure.decider.replay.handlers import StateMutatedError
from perdure.decider.replay.pending_decisions import describe_step
from perdure.decider.replay.replayer import Replay
from perdure.decider.replay.verification import omit_control
from perdure.shared.definitions import resolve_workflow
from perdure.shared.payloads.failures import encode_failure
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.protocol import decisions as d
from perdure.shared.protocol import events as e
from perdure.shared.protocol.requests import Update
from perdure.shared.protocol.value_types import FailureInfo

RECORDED_EVENT_TYPES = {
    d.ScheduleActivityTask: e.ActivityTaskScheduled,
    d.RequestCancelActivityTask: e.ActivityTaskCancelRequested,
    d.StartTimer: e.TimerStarted,
    d.CancelTimer: e.TimerCanceled,
    d.RecordMarker: e.MarkerRecorded,
    d.SetTags: e.WorkflowTagsSet,
    d.AcceptUpdate: e.WorkflowUpdateAccepted,
    d.CompleteUpdate: e.WorkflowUpdateCompleted,
    d.StartChildWorkflowExecution: e.StartChildWorkflowExecutionInitiated,
    d.AwaitExternalWorkflowExecution: e.AwaitExternalWorkflowExecutionInitiated,
    d.SignalExternalWorkflowExecution: e.SignalExternalWorkflowExecutionInitiated,
    d.RequestCancelExternalWorkflowExecution: e.RequestCancelExternalWorkflowExecutionInitiated,
    d.CompleteWorkflowExecution: e.WorkflowExecutionCompleted,
    d.FailWorkflowExecution: e.WorkflowExecutionFailed,
    d.CancelWorkflowExecution: e.WorkflowExecutionCanceled,
    d.ContinueAsNewWorkflowExecution: e.WorkflowExecutionContinuedAsNew,
}


def replay_history(workflow, events, quiet=False, build="replaying"):
    replay = Replay(resolve_workflow(workflow), PayloadProcessor(), quiet, build=build)
    try:
        replay.feed_events(events)
        replay.flush()
    except BaseException:
        replay.close()
        raise
    return replay


def expect_task_failure(action):
    """Calls `action`, which must fail its decision task, and returns the failure."""
    try:
        action()
    except DecisionTaskError as error:
        return error.to_failure_info()
    raise AssertionError("the decision task did not fail")


class HistoryBuilder:
    def __init__(self, workflow, *args, verify=True, build="first"):
        """A `build` of "" records the history as release 0.1.0 does."""
        definition = resolve_workflow(workflow)
        self.workflow = workflow
        self.verify = verify
        self.build = build
        self.events = []
        self.time_ms = 1_800_000_000_000
        self.decisions = []
        self.rejected_updates = {}
        self.activities = {}
        self.timers = {}
        self.cached_replay = Replay(definition, PayloadProcessor(), build=build)
        payload = definition.signature.encode_arguments(args)
        self.add_event(e.WorkflowExecutionStarted, "w", "r" * 16, definition.spec, 1, payload)

    def add_event(self, event_type, *fields, **named_fields):
        self.events.append(event_type(len(self.events) + 1, self.time_ms, *fields, **named_fields))
        return self

    def complete_activity(self, activity_id, result=None):
        scheduled = self.activities.pop(str(activity_id))
        return self.add_event(e.ActivityTaskCompleted, scheduled.id, 0, json.dumps(result))

    def fail_activity(self, activity_id, error):
        scheduled = self.activities.pop(str(activity_id))
        return self.add_event(e.ActivityTaskFailed, scheduled.id, 0, encode_failure(error))

    def confirm_cancel(self, activity_id):
        return self.add_event(e.ActivityTaskCanceled, self.activities.pop(str(activity_id)).id, 0)

    def fire_timer(self, timer_id):
        started = self.timers.pop(str(timer_id))
        self.time_ms = max(self.time_ms, started.time_ms + started.start_to_fire_ms)
        return self.add_event(e.TimerFired, started.timer_id, started.id)

    def send_signal(self, name, *args):
        return self.add_event(e.WorkflowExecutionSignaled, name, json.dumps(args))

    def request_cancel(self):
        return self.add_event(e.WorkflowExecutionCancelRequested)

    def decide(self, *updates):
        """Runs a decision task, and returns its decisions' descriptions.

        An update is a tuple (id, name, *arguments).
        """
        requests = [
            Update(update_id, "w", name, json.dumps(args)) for update_id, name, *args in updates
        ]
        history = list(self.events)
        started_id, time_ms, results = len(history) + 2, self.time_ms, {}
        while True:
            self.cached_replay.discard_undecided_events()
            self.cached_replay.feed_events(history)
            try:
                self.decisions = self.cached_replay.compute_decisions(
                    started_id, time_ms, requests, results
                )
                break
            except StateMutatedError:
                self.deploy_code(self.workflow)
            except DecisionTaskError:
                self.deploy_code(self.workflow)
                raise
        if self.verify:
            with closing(replay_history(self.workflow, history, True, self.build)) as full_replay:
                replayed = full_replay.compute_decisions(started_id, time_ms, requests, results)
                assert [*map(omit_control, replayed)] == [*map(omit_control, self.decisions)]
        self.rejected_updates = {key: failure for key, failure in results.items() if failure}
        self.add_event(e.DecisionTaskScheduled).add_event(e.DecisionTaskStarted, started_id - 1)
        self.add_event(e.DecisionTaskCompleted, started_id - 1, started_id, build=self.build)
        for decision in self.decisions:
            self._record_decision(decision, started_id + 1)
        return [describe_step(decision) for decision in self.decisions]

    def _record_decision(self, decision, completed_id):
        event_type = RECORDED_EVENT_TYPES[type(decision)]
        fields = {"started_event_id": 0, "new_execution_run_id": "next", **asdict(decision)}
        if event_type is e.TimerCanceled and decision.timer_id in self.timers:
            fields["started_event_id"] = self.timers.pop(decision.timer_id).id
        self.add_event(
            event_type,
            completed_id,
            **{name: fields[name] for name in event_type.__struct_fields__[3:] if name in fields},
        )
        event = self.events[-1]
        if event_type is e.ActivityTaskScheduled:
            self.activities[event.activity_id] = event
        elif event_type is e.TimerStarted:
            self.timers[event.timer_id] = event

    def deploy_code(self, workflow, build=None):
        """Evicts the run. By default, another `workflow` is another build."""
        if build is None:
            build = self.build if workflow is self.workflow else f"{self.build}+1"
        self.cached_replay.close()
        self.workflow, self.build = workflow, build
        self.cached_replay = Replay(resolve_workflow(workflow), PayloadProcessor(), build=build)
        return self

    def run_query(self, name, *args):
        outcome = self.cached_replay.run_query(name, json.dumps(args))
        if self.cached_replay.invalidated:
            self.cached_replay.close()
            self.cached_replay = replay_history(self.workflow, self.events, build=self.build)
        return outcome if isinstance(outcome, FailureInfo) else json.loads(outcome)

    def list_activity_inputs(self):
        """Returns the arguments of the activities that the last batch scheduled."""
        calls = [call for call in self.decisions if type(call) is d.ScheduleActivityTask]
        return [json.loads(call.input) for call in calls]

    @property
    def result(self):
        assert type(self.decisions[-1]) is d.CompleteWorkflowExecution, self.decisions
        return json.loads(self.decisions[-1].result)
