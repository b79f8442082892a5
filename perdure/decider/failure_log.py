"""Logs a failed decision task as a warning, and as an error once its run has become stuck.

Only the coordinator knows whether another build can continue the run, and only the decider has the
exception. So the decider keeps each exception briefly, in case a `RunStuck` message follows.
"""

import asyncio
import logging
from functools import lru_cache

from perdure.decider.errors import DecisionTaskError, UnhandledWorkflowError
from perdure.shared.payloads.failures import decode_failure, summarize_failure
from perdure.shared.protocol.messages import DecisionTask, RunStuck
from perdure.shared.protocol.value_types import FailureInfo
from perdure.shared.tracebacks import build_traceback

logger = logging.getLogger("perdure")

RETENTION_S = 10.0
MAX_RETAINED_COUNT = 4_096  # A traceback keeps the variables of its run in memory.


class FailureLog:
    def __init__(self) -> None:
        self._retained: dict[int, tuple[Exception, FailureInfo]] = {}  # by nonce, oldest first
        self._warn_once = lru_cache(maxsize=10_000)(_log_warning)

    def record_failure(self, task: DecisionTask, error: Exception, failure: FailureInfo) -> None:
        workflow_id, nonce = task.task_token.workflow_id, task.task_token.nonce
        summary = summarize_failure(failure)
        self._warn_once(workflow_id, task.run_id, task.last_decision_nonce, summary)
        if len(self._retained) >= MAX_RETAINED_COUNT:
            del self._retained[next(iter(self._retained))]
        self._retained[nonce] = error, failure
        asyncio.get_running_loop().call_later(RETENTION_S, self._retained.pop, nonce, None)

    def report_stuck_run(self, message: RunStuck) -> None:
        error: BaseException
        if retained := self._retained.pop(message.task_token.nonce, None):
            error, failure = _build_logged_error(retained[0]), retained[1]
        elif message.failure is not None:
            error, failure = decode_failure(message.failure), message.failure
        else:  # The message is a duplicate.
            return
        workflow_id, summary = message.task_token.workflow_id, summarize_failure(failure)
        extra = {"workflow_id": workflow_id, "run_id": message.run_id}
        logger.error("workflow %r is stuck: %s", workflow_id, summary, exc_info=error, extra=extra)


def _build_logged_error(error: Exception) -> BaseException:
    """The traceback shows the workflow's lines, not those at which the decider noticed."""
    if isinstance(error, UnhandledWorkflowError):
        return error.error
    if not isinstance(error, DecisionTaskError):
        return error
    locations = [(code.co_filename, line, code.co_name) for code, line in error.locations]
    logged: Exception = type(error.error_type, (Exception,), {})(str(error))
    return logged.with_traceback(build_traceback(locations))


def _log_warning(workflow_id: str, run_id: str, last_decision_nonce: int, summary: str) -> None:
    """The arguments are equal for each retry of one decision task that fails in the same way."""
    message = "unless another build can continue it, workflow %r is stuck: %s"
    extra = {"workflow_id": workflow_id, "run_id": run_id}
    logger.warning(message, workflow_id, summary, extra=extra)
