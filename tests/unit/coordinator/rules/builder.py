"""Builds one workflow's state by applying inputs to the rules, and collects their effects."""

from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from perdure.coordinator.cluster.shard import Fence, Shard
from perdure.coordinator.internal_messages import PrefetchedFork
from perdure.coordinator.rules import activities, decision_tasks, input_handlers
from perdure.coordinator.state.batch_context import BatchContext
from perdure.coordinator.state.loading import build_entry
from perdure.coordinator.state.pending_changes import PendingChanges
from perdure.coordinator.state.staging import stage_entry
from perdure.shared.protocol import keys
from perdure.shared.protocol.decisions import ScheduleActivityTask
from perdure.shared.protocol.events import decode_event
from perdure.shared.protocol.messages import ClaimRequest, DecisionTaskFailure, DecisionTaskResult
from perdure.shared.protocol.requests import Reply, ReportDecision, Start
from perdure.shared.protocol.state import OpenActivity, OutboxEntry
from perdure.shared.protocol.value_types import ActivitySpec, FailureInfo, RunRef, RunSpec
from perdure.shared.runtime import Runtime
from perdure.shared.store import Commit

WORKFLOW_ID = "w"
START_MS = 1_000_000
FAILURE = FailureInfo("ValueError", "bad value", lineage=("builtins.ValueError",))


class Effects(NamedTuple):
    """What one batch wrote and sent."""

    events: list
    messages: list
    requests: list  # added to the outbox
    enqueued_tasks: list
    result_acks: list  # nonces
    commit: Commit

    @property
    def event_types(self):
        return [event.type for event in self.events]

    @property
    def reply(self):
        [reply] = [message for message in self.messages if type(message) is Reply]
        return reply


class StateBuilder:
    def __init__(self, workflow_id=WORKFLOW_ID):
        self.live_builds = [""]
        self.context = BatchContext(Runtime(random=Random(0)), lambda _: self.live_builds, START_MS)
        self.history = []  # of all runs
        self.table = {}  # the state table as the commits so far have written it
        self._entry = build_entry(workflow_id, 0, self.context, {})

    @property
    def state(self):
        return self._entry.state

    def apply(self, *inputs, sender="client"):
        for message in inputs:
            input_handlers.apply_input(self.state, sender, message)
        return self.commit()

    def advance(self, duration_ms):
        self.context.now_ms += duration_ms
        input_handlers.apply_deadlines(self.state, 100)
        return self.commit()

    def dispatch_decision_task(self):
        task = self.state.decision_task
        assert task.queued_ms
        message = decision_tasks.dispatch_task(self.state, task, "decider", "decider name")
        self.commit()
        return message

    def apply_decisions(self, *decisions):
        """Dispatches the queued decision task, and completes it as its kind of decider would."""
        task_token = self.dispatch_decision_task().task_token
        if not self.state.semantics.deciders_poll:
            return self.apply(DecisionTaskResult(task_token, list(decisions)), sender="decider")
        self.apply(ClaimRequest(task_token, 1))
        request_id = self.context.runtime.generate_id()
        return self.apply(ReportDecision(request_id, WORKFLOW_ID, task_token, list(decisions)))

    def fail_decision_task(self):
        return self.apply(DecisionTaskFailure(self.dispatch_decision_task().task_token, FAILURE))

    def schedule_activity(self, **options):
        self.apply_decisions(ScheduleActivityTask("a", ActivitySpec("send", **options), "[1]"))
        return self.state.find_item(OpenActivity, "a")

    def dispatch_activity(self, task, is_poller=False):
        message = activities.dispatch_attempt(self.state, task, "worker", "worker name", is_poller)
        self.commit()
        return message.task_token

    def reload_state(self):
        self._entry = build_entry(self.state.workflow_id, 0, self.context, self.table)

    def commit(self):
        """Ends the batch, and checks that every change to the state was staged."""
        state, commit = self.state, Commit(0, b"", b"")
        stage_entry(self._entry, Shard(0, Fence(), b""), commit, is_evicting=False)
        table_key = keys.build_state_key(state.workflow_id)
        for key, name in commit.removes:
            if key == table_key:
                self.table.pop(name, None)
        self.table |= {name: value for key, name, value in commit.puts if key == table_key}
        reloaded = build_entry(state.workflow_id, 0, self.context, self.table).state
        assert (reloaded.run, reloaded.items) == (state.run, state.items)

        changes = state.changes
        state.changes = PendingChanges(saved_replies=changes.saved_replies)
        changed_items = [state.items.get(key) for key in changes.item_keys]
        effects = Effects(
            [decode_event(event) for _, _, events in changes.appends for event in events],
            [message for _, message in changes.messages],
            [item.request for item in changed_items if type(item) is OutboxEntry],
            [task for _, task in self.context.enqueued_tasks],
            [nonce for _, nonce in changes.result_acks],
            commit,
        )
        self.context.enqueued_tasks.clear()
        self.history += effects.events
        return effects


def build_start(request_id="start", **options):
    return Start(request_id, WORKFLOW_ID, options.pop("workflow", RunSpec("order")), **options)


def start_run(**options):
    """Returns a builder whose run has its first decision task queued."""
    builder = StateBuilder()
    builder.apply(build_start(workflow=RunSpec("order", **options)))
    return builder


def start_idle_run(**options):
    """Returns a builder whose run has completed its first decision task, with no decisions."""
    builder = start_run(**options)
    builder.apply_decisions()
    return builder


def prefetch_fork(source, workflow_id, last_event_id):
    run = replace(source.state.run)
    ref = RunRef(run.workflow_id, run.run_id)
    history = list(source.history)
    return PrefetchedFork("fork", workflow_id, ref, last_event_id, source_run=run, history=history)
