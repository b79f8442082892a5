"""Runs an attempt's interceptors in a task, around a function in that task, a thread or a process.

While the function runs elsewhere, the attempt is cancelled and stopped as if it had no interceptor.
"""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any

from msgspec.structs import replace

from perdure.activity_worker.execution import invocation
from perdure.activity_worker.execution.attempt import Attempt, CompleteAsync
from perdure.activity_worker.execution.attempt_info import Info
from perdure.activity_worker.execution.invocation import AttemptOutcome
from perdure.activity_worker.execution.thread_jobs import ThreadJob
from perdure.activity_worker.execution.thread_pool import ThreadPool
from perdure.shared.context_propagation import capture_context
from perdure.shared.hooks import traceparent_var
from perdure.shared.interception import FunctionCall
from perdure.shared.payloads.codec.scope import tolerate_all
from perdure.shared.payloads.failures import decode_failure
from perdure.shared.protocol.messages import ActivityTask

type Result = tuple[Any, BaseException | None]  # A future would replace a `CancelledError`.
type Job = tuple[Callable[[], Any], asyncio.Future[Result]]

_loop_thread = ThreadPoolExecutor(1, "perdure-interceptors")  # starts with its first job


class InterceptedExecutor:
    def __init__(
        self,
        run_in_subprocess: Callable[[Attempt, ActivityTask], AttemptOutcome] | None = None,
        kill_subprocess: Callable[[Attempt], None] | None = None,
    ) -> None:
        """A subprocess passes neither argument, and runs each function itself."""
        self._loop = asyncio.get_running_loop()
        self._run_in_subprocess = run_in_subprocess
        self._kill_subprocess = kill_subprocess
        self._threads = ThreadPool[Job, Result](_run_job, _finish_job)
        self._submit_job: Callable[[Job], None] = self._threads.submit

    async def run_attempt(self, attempt: Attempt) -> AttemptOutcome:
        definition = attempt.activity.definition
        if definition.process and self._run_in_subprocess:
            call_function = self._call_in_subprocess
        else:
            call_function = self._call_in_task if definition.is_async else self._call_in_thread
        task = asyncio.current_task()
        assert task is not None
        attempt.is_in_interceptor, attempt.interrupt = True, task.cancel
        return await invocation.call_intercepted(attempt, partial(call_function, attempt))

    def run_in_main_thread(self, attempt: Attempt, runner: asyncio.Runner) -> AttemptOutcome:
        """In a subprocess, a `def` keeps the main thread, which `signal.signal` requires.

        Another thread runs the event loop of `runner` meanwhile.
        """
        jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._submit_job = jobs.put
        outcome = _loop_thread.submit(runner.run, self.run_attempt(attempt), context=Context())
        outcome.add_done_callback(lambda _: jobs.put(None))
        while (job := jobs.get()) is not None:
            self._loop.call_soon_threadsafe(_finish_job, job, _run_job(job))
        return outcome.result()

    def close(self) -> None:
        self._threads.close()

    async def _call_in_task(self, attempt: Attempt, call: FunctionCall[Info]) -> Any:
        return await call.function(*call.args, **call.kwargs)

    async def _call_in_thread(self, attempt: Attempt, call: FunctionCall[Info]) -> Any:
        def call_function() -> Any:
            if attempt.cancelled:
                raise asyncio.CancelledError
            arguments = call.args, call.kwargs
            return invocation.call_blocking(attempt, call.function, arguments, self._run_on_loop)

        return await self._run_in_thread(attempt, partial(ThreadJob(attempt).run, call_function))

    async def _call_in_subprocess(self, attempt: Attempt, call: FunctionCall[Info]) -> Any:
        assert self._run_in_subprocess is not None
        task, signature = attempt.task, attempt.activity.definition.signature
        task = replace(
            task,
            activity=replace(task.activity, context=capture_context()),
            input=signature.encode_arguments(call.args, call.kwargs, tolerate_all),
            trace=traceparent_var.get(),
            domain=None,  # The input is no longer an SWF decider's JSON.
        )
        run = partial(self._run_in_subprocess, attempt, task)
        outcome = await self._run_in_thread(attempt, run, self._kill_subprocess)
        if outcome.status == "completed":
            return signature.decode_recorded_result(outcome.result)
        if outcome.failure is None:
            attempt.gaps = outcome.gaps
            raise CompleteAsync if outcome.status == "deferred" else asyncio.CancelledError
        error = decode_failure(outcome.failure)
        vars(error)[invocation.OUTCOME_ATTRIBUTE] = outcome
        raise error

    async def _run_in_thread(
        self,
        attempt: Attempt,
        function: Callable[[], Any],
        kill: Callable[[Attempt], None] | None = None,
    ) -> Any:
        future: asyncio.Future[Result] = self._loop.create_future()
        interrupt = attempt.interrupt
        attempt.is_in_interceptor, attempt.interrupt = False, None
        try:
            self._submit_job((partial(copy_context().run, function), future))
            result, error = await asyncio.shield(future)
        except asyncio.CancelledError:  # as by an interceptor's own timeout
            if kill is not None:
                kill(attempt)
                await future
            raise
        finally:
            attempt.is_in_interceptor, attempt.interrupt = True, interrupt
        if error is not None:
            raise error
        return result

    def _run_on_loop(self, coro: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(coro, self._loop).result()


def _run_job(job: Job) -> Result:
    try:
        return job[0](), None
    except BaseException as error:
        return None, error


def _finish_job(job: Job, result: Result) -> None:
    if not job[1].done():
        job[1].set_result(result)
