"""The base class of interceptors, and the types of their parameters."""

import inspect
from typing import TYPE_CHECKING, Any

from perdure.shared.interception import (
    METHOD_NAMES,
    BaseInterceptor,
    Call,
    FunctionCall,
    Proceed,
    RequestInfo,
    mark_default,
)

if TYPE_CHECKING:  # A client does not import the roles.
    from perdure import activity, workflow

type RequestCall = Call[RequestInfo]
type WorkflowCall = Call[workflow.Info]
type ActivityCall = FunctionCall[activity.Info]

__all__ = ["ActivityCall", "Interceptor", "Proceed", "RequestCall", "WorkflowCall"]


class Interceptor(BaseInterceptor):
    """Wraps calls. Each method awaits `proceed(call)`, and returns the result or another."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, method in vars(cls).items():
            label = f"{cls.__qualname__}.{name}"
            if name.startswith("intercept_") and name not in METHOD_NAMES:
                raise TypeError(f"{label} is never called; expected {', '.join(METHOD_NAMES)}")
            if name in METHOD_NAMES and not inspect.iscoroutinefunction(inspect.unwrap(method)):
                raise TypeError(f"{label} must be an async def")

    @mark_default
    async def intercept_request(self, call: RequestCall, proceed: Proceed[RequestCall]) -> Any:
        """Wraps a client's call. `call.kind` is the method's name, such as "start" or "signal"."""
        return await proceed(call)

    @mark_default
    async def intercept_workflow(self, call: WorkflowCall, proceed: Proceed[WorkflowCall]) -> Any:
        """Wraps a run's function. This is workflow code, so it is replayed."""
        return await proceed(call)

    @mark_default
    async def intercept_handler(self, call: WorkflowCall, proceed: Proceed[WorkflowCall]) -> Any:
        """Wraps a "signal", "update" or "query" handler. This is workflow code too."""
        return await proceed(call)

    @mark_default
    async def intercept_activity(self, call: ActivityCall, proceed: Proceed[ActivityCall]) -> Any:
        """Wraps one attempt, on the event loop even if the activity runs in a thread."""
        return await proceed(call)
