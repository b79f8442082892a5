"""Tracks the current attempt. `patches` propagates it to the threads that an activity uses."""

from contextvars import ContextVar

from perdure.activity_worker.execution.attempt import Attempt

attempt_var: ContextVar[Attempt | None] = ContextVar("perdure.attempt", default=None)
get_current_attempt = attempt_var.get
