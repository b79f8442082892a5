from perdure.console.history_summary import HistorySummary
from perdure.shared.protocol import events
from perdure.shared.protocol.value_types import ActivitySpec, FailureInfo, RunRef, RunSpec


def build_summary(*history, include_previews=True):
    summary = HistorySummary(include_previews)
    for event in history:
        summary.add(event)
    return summary


def test_an_attempt_that_is_reported_late_does_not_count_as_queued():
    [span] = build_summary(
        events.ActivityTaskScheduled(1, 1_000, 0, "1", ActivitySpec("charge")),
        events.ActivityTaskStarted(2, 1_090, 1, early_ms=80),
        events.ActivityTaskCompleted(3, 1_090, 1, 2),
    ).spans
    assert (span.opened_ms, span.started_ms, span.closed_ms) == (1_000, 1_010, 1_090)


def test_each_closing_event_sets_its_span_state():
    child = RunRef("child", "run")
    summary = build_summary(
        events.ActivityTaskScheduled(1, 0, 0, "load", ActivitySpec("copy")),
        events.ActivityTaskTimedOut(2, 0, 1, 0, "SCHEDULE_TO_START"),
        events.TimerStarted(3, 0, 0, "1", 5),
        events.TimerCanceled(4, 0, 0, "1", 3),
        events.WorkflowUpdateAccepted(5, 0, 0, "u", "add"),
        events.WorkflowUpdateCompleted(6, 0, 0, "u", failure=FailureInfo("Full")),
        events.StartChildWorkflowExecutionInitiated(7, 0, 0, "child", RunSpec("ship")),
        events.ChildWorkflowExecutionTerminated(8, 0, 7, 0, child),
        events.AwaitExternalWorkflowExecutionInitiated(9, 0, 0, "other"),
        events.AwaitExternalWorkflowExecutionFailed(10, 0, 9, 0, "other", "UNKNOWN"),
    )
    assert [(span.name, span.state) for span in summary.spans] == [
        ("load (copy)", "timed_out"),
        ("timer 1", "cancelled"),
        ("add", "failed"),
        ("ship", "terminated"),
        ("other", "failed"),
    ]


def test_encoded_payloads_are_not_previewed():
    signal = events.WorkflowExecutionSignaled(1, 0, "pay", "~codec:AAAA")
    [row] = build_summary(signal, include_previews=False).rows
    assert (row.name, row.preview) == ("pay", "")
