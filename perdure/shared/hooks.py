"""The instrumentation hooks that roles call. `perdure.telemetry` registers the observers."""

from contextvars import ContextVar

from perdure.shared.protocol.state import Run


class Observer:
    """Each method does nothing unless it is overridden. An override must not raise or block."""

    def on_commit(self, duration_s: float) -> None:
        """Called after a coordinator commits a batch to the store."""

    def on_dispatch(self, kind: str, queued_s: float) -> None:
        """Called when a coordinator dispatches a task; `kind` is "decision" or "activity"."""

    def on_run_closed(self, run: Run) -> None:
        """Called after a coordinator commits the closing event of `run`."""

    def on_decision_task_finished(
        self, workflow: str, duration_s: float, *, cache_miss: bool, failed: bool
    ) -> None:
        """Called when a decider ends a task; `cache_miss` means that it replayed the history."""

    def on_attempt_finished(self, activity: str, outcome: str, duration_s: float) -> None:
        """Called when a worker ends an attempt, even one whose thread is still blocked."""


observers: list[Observer] = []
# Set by tracing. It travels apart from the context, because a coordinator must be able to read it.
traceparent_var: ContextVar[str | None] = ContextVar("perdure.traceparent", default=None)
# Set by the console and the CLI: the user to whom the current task's requests are attributed.
actor_var: ContextVar[str | None] = ContextVar("perdure.actor", default=None)
