"""Every difference between a native run and a run in an SWF domain."""

from perdure.shared.protocol import events, keys
from perdure.shared.protocol.state import OpenChild, Run, SwfRunState
from perdure.shared.protocol.value_types import OPEN_STATUSES, ClosePolicy, RunSpec


class Semantics:
    """The behaviour of a run that workflow code decides."""

    supports_extensions = True  # queries, updates, pausing and forking
    # A decider is sent a started task. An SWF decider polls, and its claim starts the task.
    deciders_poll = False
    # A close decision that missed a signal is discarded. SWF rejects one that missed any event.
    rejects_close_with_unseen_events = False
    records_repeated_cancel = False
    # A cancel request closes a deferred activity. In SWF the next heartbeat's reply delivers it.
    cancels_activity_by_heartbeat = False
    # What follows a timeout or a close waits until the attempt has stopped. In SWF nothing waits.
    awaits_stopped_attempts = True
    # If a child's start fails because its id is in use, a cancel must not reach the other workflow.
    restricts_cancel_to_own_child = True
    records_parent_close_reason = True
    # Whether the timeout, the trace and the children carry over on continue-as-new.
    continuation_inherits = True

    def create_swf_state(self) -> SwfRunState | None:
        return None

    def apply_event(self, run: Run, event: events.AnyEvent) -> None:
        """Updates `run.swf` for a new event."""

    def get_queue_override(self, run: Run) -> tuple[str | None, int | None]:
        """Returns the queue that a decider chose for later decision tasks, and its timeout."""
        return None, None

    def get_child_policy(self, run: Run, override: ClosePolicy | None) -> ClosePolicy | None:
        """Returns the policy for all children of a run that is terminated or times out."""
        return None

    def get_close_policy(self, child: OpenChild, policy: ClosePolicy | None) -> ClosePolicy | None:
        """Returns what happens to `child` when its parent closes with the child policy `policy`."""
        return child.close_policy

    def list_domain_indexes(self, run: Run) -> list[tuple[str, int]]:
        """Returns each domain index that lists `run`, with the time by which it is ordered."""
        return []


class SwfSemantics(Semantics):
    supports_extensions = False
    deciders_poll = True
    rejects_close_with_unseen_events = True
    records_repeated_cancel = True
    cancels_activity_by_heartbeat = True
    awaits_stopped_attempts = False
    restricts_cancel_to_own_child = False
    records_parent_close_reason = False
    continuation_inherits = False

    def create_swf_state(self) -> SwfRunState:
        return SwfRunState()

    def apply_event(self, run: Run, event: events.AnyEvent) -> None:
        assert run.swf is not None
        match event:
            case events.ActivityTaskScheduled():
                run.swf.activity_scheduled_ms = event.time_ms
            case events.DecisionTaskCompleted():
                if event.execution_context is not None:
                    run.swf.context_event_id = event.id
                if event.queue is not None:
                    run.swf.queue, run.swf.queue_timeout_ms = event.queue, event.queue_timeout_ms
            case events.DecisionTaskTimedOut() if run.swf.queue_timeout_ms is not None:
                run.swf.queue = run.swf.queue_timeout_ms = None

    def get_queue_override(self, run: Run) -> tuple[str | None, int | None]:
        assert run.swf is not None
        return run.swf.queue, run.swf.queue_timeout_ms

    def get_child_policy(self, run: Run, override: ClosePolicy | None) -> ClosePolicy:
        return override or run.workflow.child_policy

    def get_close_policy(self, child: OpenChild, policy: ClosePolicy | None) -> ClosePolicy | None:
        return policy

    def list_domain_indexes(self, run: Run) -> list[tuple[str, int]]:
        domain = run.workflow.domain
        assert domain is not None
        if run.status in OPEN_STATUSES:
            return [(keys.build_domain_index_key(domain, "open"), run.started_ms)]
        return [
            (keys.build_domain_index_key(domain, "closed"), run.started_ms),
            (keys.build_domain_index_key(domain, "closing"), run.closed_ms),
        ]


_NATIVE, _SWF = Semantics(), SwfSemantics()


def get_semantics(spec: RunSpec) -> Semantics:
    return _NATIVE if spec.domain is None else _SWF
