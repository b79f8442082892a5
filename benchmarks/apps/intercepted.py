"""The chains of `features` under an interceptor, which applies to a whole app."""

from typing import Any

from benchmarks.apps.features import (
    add_one_in_subprocess,
    add_one_in_thread,
    chain,
    step,
    step_chain,
)
from perdure import Interceptor, Proceed

__all__ = ["add_one_in_subprocess", "add_one_in_thread", "chain", "step", "step_chain"]


class PassThrough(Interceptor):
    async def intercept_activity(self, call: Any, proceed: Proceed[Any]) -> Any:
        return await proceed(call)

    intercept_request = intercept_workflow = intercept_activity


interceptor = PassThrough()
