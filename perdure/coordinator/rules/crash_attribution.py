"""Decides which task caused a member to crash.

One crash proves nothing, so it does not count as a failed attempt. Tasks that are lost together
repeatedly are retried with jitter, and workers start them in isolation, to identify the cause.
"""

from perdure.coordinator.internal_messages import TaskLost
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.backoff import compute_backoff
from perdure.shared.protocol.state import PendingTask
from perdure.shared.protocol.value_types import FailureInfo

MIN_CRASHES_TO_SUSPECT = 2
# Above MIN_CRASHES_TO_SUSPECT, so that an isolated start comes first: another coordinator's task
# may have crashed the member before any heartbeat listed it.
MIN_CRASHES_AS_ONLY_TASK = 3
MIN_CRASHES_AMONG_OTHER_TASKS = 8
ISOLATED_CRASH_WEIGHT = 3
MAX_JITTER_MS = 30_000
DECIDER_LOST = FailureInfo("DeciderLost", "its deciders keep dying while they run its code")


def attribute_crash(state: MutableState, task: PendingTask, report: TaskLost) -> bool:
    """Counts the crash against `task`, and returns whether `task` is now considered its cause."""
    if not report.member_crashed or report.isolated_nonce not in (0, report.task_token.nonce):
        return False
    state.add_crash_count(task, ISOLATED_CRASH_WEIGHT if report.isolated_nonce else 1)
    threshold = MIN_CRASHES_AS_ONLY_TASK if report.was_only_task else MIN_CRASHES_AMONG_OTHER_TASKS
    is_suspect = report.is_prime_suspect or bool(report.isolated_nonce)
    return is_suspect and task.crash_count >= threshold


def draw_jitter_ms(state: MutableState, task: PendingTask, report: TaskLost) -> int:
    is_suspect = report.member_crashed and task.crash_count >= MIN_CRASHES_TO_SUSPECT
    if not is_suspect or report.isolated_nonce:
        return 0
    max_delay_ms = int(compute_backoff(task.crash_count, 500, MAX_JITTER_MS))
    return state.context.runtime.random.randrange(max_delay_ms)


def crashes_deciders(state: MutableState) -> bool:
    return state.decision_task is not None and state.decision_task.latest_failure == DECIDER_LOST
