"""An event loop without a clock or I/O. It runs ready callbacks in order until none is left.

An activation is one call of `WorkflowLoop.activate`: a batch of events, a query or a teardown.
"""

import asyncio
import itertools
import logging
import sys
from collections import OrderedDict, deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from threading import get_ident
from types import FrameType, MethodType
from typing import Any, NoReturn

from perdure.decider import errors
from perdure.decider.event_loop import anyio_compat, asyncio_compat
from perdure.decider.event_loop.futures import Future, Task
from perdure.decider.event_loop.polling import Callback as Callback
from perdure.decider.event_loop.polling import Poller
from perdure.decider.source_locations import SourceLocation, is_user_code, list_user_locations
from perdure.shared.protocol.limits import MAX_OPEN_TASKS

logger = logging.getLogger("perdure.workflow")

MAX_TASKS = 4 * MAX_OPEN_TASKS
MAX_TEARDOWN_ITERATIONS = 100
BYTES_PER_WORK_UNIT = 500
_EVICTED_MESSAGE = "the run was evicted from the cache"

# The watchdog samples these, by thread id.
active_loops: dict[int, WorkflowLoop] = {}
# Called with each task that is created in the current context.
task_listener: ContextVar[Callable[[Task], None] | None] = ContextVar("listener", default=None)
# Tasks and generators that teardown could not end. They are never freed, because the garbage
# collector would run their `finally` blocks inside another workflow.
_leaked: list[object] = []


class Handle:
    __slots__ = ("args", "callback", "context")

    def __init__(self, callback: Callback, args: Any, context: Context | None) -> None:
        self.callback: Callback | None = callback
        self.args = args
        self.context = copy_context() if context is None else context

    def cancel(self) -> None:
        self.callback = self.args = None

    def cancelled(self) -> bool:
        return self.callback is None


class WorkflowLoop(asyncio_compat.DeterministicLoop):
    """Implements the part of asyncio's loop interface that tasks, locks and timeouts use."""

    # CPython accesses attributes more slowly if an instance has over 30 outside of slots.
    __slots__ = (
        "_context",
        "_poller",
        "activation_id",
        "conditions",
        "creation_indexes",
        "decision_count",
        "error",
        "evicted",
        "failed_tasks",
        "generators",
        "now_ms",
        "read_only",
        "ready",
        "rules_version",
        "tasks",
        "timed_out",
        "work",
    )

    def __init__(self, default_location: SourceLocation) -> None:
        self.default_location = default_location  # reported when an error has no user frame
        self.now_ms = 0
        self.rules_version = 1  # of the replay rules that apply to the current batch
        self.ready: deque[Handle] = deque()
        self.tasks: dict[int, Task] = {}
        self.failed_tasks: list[Task] = []  # those not yet checked for an unhandled error
        self.conditions: OrderedDict[Callable[[], bool], None] = OrderedDict()
        self.creation_indexes = itertools.count(1)
        self.error: errors.DecisionTaskError | None = None
        self.read_only = False
        self.guard_enabled = True
        self.evicted = False
        self.uses_task_groups = False
        self.activation_id = 0
        self.decision_count = 0
        self.work = 0  # units of work in this activation; each extends the watchdog's timeout
        self.timed_out = False  # set by the watchdog
        self.max_tasks = MAX_TASKS  # lower if the run shares the thread of the decider's loop
        self._last_task_id = 0
        # Each async generator has the context and the task in which its iteration began.
        self.generators: dict[AsyncGenerator[Any], tuple[Context, asyncio.Task[Any] | None]] = {}
        self._generator_prune_threshold = 0
        self._context = Context()
        self._poller: Poller | None = None

    def activate[*Ts, R](self, function: Callable[[*Ts], R], *args: *Ts) -> R:
        """Calls `function` with this as the running loop, then restores the outer loop and task."""
        outer_loop = asyncio_compat.get_running_loop_or_none()
        outer_task = outer_loop and asyncio.current_task(outer_loop)
        outer_hooks, thread_id = sys.get_asyncgen_hooks(), get_ident()
        self.activation_id += 1
        self.work, self.timed_out = 0, False
        if outer_task:
            asyncio_compat.leave_task(outer_loop, outer_task)
        sys.set_asyncgen_hooks(self._track_generator, _skip_finalization)
        asyncio_compat.set_running_loop(self)
        active_loops[thread_id] = self
        try:
            return self._context.run(function, *args)
        finally:
            active_loops.pop(thread_id, None)
            if isinstance(outer_loop, WorkflowLoop):  # a garbage collection began this teardown
                active_loops[thread_id] = outer_loop
            asyncio_compat.set_running_loop(outer_loop)
            sys.set_asyncgen_hooks(*outer_hooks)
            if outer_task:
                asyncio_compat.enter_task(outer_loop, outer_task)

    def run_until_idle(self) -> None:
        ready = self.ready
        while True:
            if self._poller is not None:
                self._poller.resume_all()
            while ready:
                self.run_next_callback()
            if not (self.conditions and self._release_one_condition()):
                return

    def run_next_callback(self) -> None:
        handle = self.ready.popleft()
        if handle.callback is not None:
            try:
                handle.context.run(handle.callback, *handle.args)
            except BaseException as error:
                self.handle_uncaught(error)
        if self.error is not None:
            raise self.error

    def _release_one_condition(self) -> bool:
        """Releases only one waiter, because its code may make the next condition false."""
        released = next((poll for poll in self.conditions if poll()), None)
        if self.error is not None:
            raise self.error
        if released is not None:
            del self.conditions[released]
        return released is not None

    # Stopping workflow code

    def handle_uncaught(self, error: BaseException, location: SourceLocation | None = None) -> None:
        locations = [location or self.default_location]
        self.error = self.error or errors.UnhandledWorkflowError(error, locations)

    def abort(self, message: str, error_type: str = errors.NONDETERMINISM) -> NoReturn:
        """Fails the decision task at the current line of user code, and unwinds that code."""
        if self.error is None:
            task = asyncio.current_task(self)  # type: ignore[arg-type]
            fallback = getattr(task, "location", None) or self.default_location
            locations = list_user_locations(iter_workflow_frames(sys._getframe()))[::-1]
            self.error = errors.DecisionTaskError(error_type, message, locations or [fallback])
        raise errors.WorkflowAbort(message)

    def reject_mutation(self, action: str) -> NoReturn:
        self.abort(f"a query or a validator can only read the run; it cannot {action}", "ReadOnly")

    def require_thread(self) -> None:
        if self.max_tasks < MAX_TASKS:
            self.error = self.error or errors.ThreadRequired()

    def tear_down(self) -> None:
        """Unwinds every task now, without decisions or logs, so that no finalizer does it later."""
        self.evicted = True
        if self.tasks or self.generators:
            self.activate(self._unwind_tasks)
        self.ready.clear()
        self.conditions.clear()
        self.failed_tasks.clear()
        self.error = self._poller = None

    def _unwind_tasks(self) -> None:
        self.read_only = False
        self.work = len(self.tasks)
        for _ in range(MAX_TEARDOWN_ITERATIONS):
            if not self.tasks:
                break
            for task in list(self.tasks.values()):
                coroutine: Any = None if task.done() else task.get_coro()
                asyncio_compat.enter_task(self, task)
                try:
                    task.get_context().run(coroutine.throw, errors.WorkflowAbort(_EVICTED_MESSAGE))
                except BaseException:
                    del self.tasks[task.id]
                    asyncio_compat.detach_awaited_future(task)
                finally:
                    asyncio_compat.leave_task(self, task)
        for generator, (context, _) in tuple(self.generators.items()):
            with suppress(BaseException):
                context.run(generator.athrow(errors.WorkflowAbort()).send, None)
        _leaked.extend(self.tasks.values())
        _leaked.extend(filter(_is_unfinished, self.generators))
        self.tasks.clear()
        self.generators.clear()

    def _track_generator(self, generator: AsyncGenerator[Any]) -> None:
        """Keeps `generator` until teardown, as the time of a garbage collection is arbitrary."""
        if len(self.generators) > self._generator_prune_threshold:
            self.generators = {g: c for g, c in self.generators.items() if _is_unfinished(g)}
            self._generator_prune_threshold = 2 * len(self.generators)
        self.generators[generator] = get_task_context(), asyncio.current_task()

    async def close_abandoned_generators(self) -> None:
        """Runs the cleanup of the suspended generators of the current task and of ended tasks."""
        for generator, (_, task) in tuple(self.generators.items()):
            is_abandoned = task is None or task.done() or task is asyncio.current_task()
            if is_abandoned and not getattr(generator, "ag_running", False):
                try:
                    await generator.aclose()
                except Exception:  # asyncio also only logs it
                    logger.exception("the cleanup of %r failed", generator)

    def create_root_task(
        self,
        coroutine: Coroutine[Any, Any, Any],
        name: str | None = None,
        context: Context | None = None,
        eager_start: bool | None = None,
        location: SourceLocation | None = None,
    ) -> Task:
        """The caller must remove the task from `tasks` when it ends."""
        task = Task.__new__(Task)
        task.id = self._last_task_id = self._last_task_id + 1
        task.creation_index = next(self.creation_indexes)
        task.location, task.is_root = location, True
        loop: Any = self
        name = name or f"Task-{task.id}"
        Task.__init__(
            task, coroutine, loop=loop, name=name, context=context, eager_start=bool(eager_start)
        )
        self.tasks[task.id] = task
        return task

    # asyncio's loop interface

    def call_soon(self, callback: Callback, *args: Any, context: Context | None = None) -> Handle:
        if self.read_only:
            self.reject_mutation("wake a task")
        if type(callback) is MethodType and anyio_compat.is_cancel_delivery(callback):
            self._poller = self._poller or Poller(
                self.call_soon, self.ready.__len__, self._get_progress
            )
            handle: Handle = self._poller.schedule(callback, args)
        else:
            handle = Handle(callback, args, context)
            self.ready.append(handle)
        return handle

    def _get_progress(self) -> object:
        return self.decision_count, self._last_task_id, len(self.tasks)

    def run_in_executor(self, executor: object, function: Callback, *args: Any) -> Future:
        """Runs a call of structlog's async methods, such as `ainfo`, at once and in this thread."""
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("structlog."):
            _build_unsupported_method("run_in_executor")(self)
        future = self.create_future()
        future.set_result(function(*args))
        return future

    def get_task_factory(self) -> None:
        return None

    def create_future(self) -> Future:
        future = Future(loop=self)  # type: ignore[arg-type]
        future.creation_index = next(self.creation_indexes)
        return future

    def create_task(self, coroutine: Coroutine[Any, Any, Any], **options: Any) -> Task:
        if self.read_only:
            coroutine.close()
            self.reject_mutation("start a task")
        if len(self.tasks) >= self.max_tasks:
            coroutine.close()
            if self.max_tasks == MAX_TASKS:
                self.abort(f"a run can have {MAX_TASKS:,} tasks at once", "LimitExceeded")
            # The code continues to its next await, so the other coroutines of a `gather` close too.
            self.require_thread()
            return self.create_future()  # type: ignore[return-value]
        frame: Any = sys._getframe(1)
        code = frame.f_code  # Each read of this attribute calls the guard's audit hook.
        location, shielded, group = None, False, None
        if code is asyncio_compat.GROUP_CREATE_TASK_CODE or anyio_compat.is_spawn(code, frame):
            group, self.uses_task_groups = frame.f_locals["self"], True
        while code is not None and code is not _ACTIVATE_CODE:
            if is_user_code(code.co_filename):
                location = code, frame.f_lineno
                break
            shielded = shielded or code is asyncio_compat.SHIELD_CODE
            code = (frame := frame.f_back) and frame.f_code
        task = self.create_root_task(coroutine, location=location, **options)
        task.is_root, task.shielded, task.group = False, shielded, group
        task.parent_id = getattr(asyncio.current_task(), "id", 0)
        task.add_done_callback(self._remove_task)
        if listener := task_listener.get():
            listener(task)
        return task

    def _remove_task(self, task: Task) -> None:
        del self.tasks[task.id]
        if asyncio_compat.has_unretrieved_exception(task):
            self.failed_tasks.append(task)

    def time(self) -> float:
        return self.now_ms / 1000

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """Does nothing, as finalizers call it at arbitrary times. See `failed_tasks` instead."""


_ACTIVATE_CODE = WorkflowLoop.activate.__code__


def iter_workflow_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields `frame` and its callers within the current activation, innermost first."""
    while frame is not None and frame.f_code is not _ACTIVATE_CODE:
        yield frame
        frame = frame.f_back


def get_task_context() -> Context:
    """Returns the current task's own context, as a token cannot be reset in a copy."""
    task = asyncio.current_task()
    return copy_context() if task is None else task.get_context()


def _skip_finalization(generator: object) -> None:
    pass


def _is_unfinished(generator: Any) -> bool:
    return generator.ag_frame is not None


def _build_unsupported_method(name: str) -> Callable[..., NoReturn]:
    def reject_call(loop: WorkflowLoop, *args: Any, **kwargs: Any) -> NoReturn:
        loop.abort(f"a workflow cannot use threads or I/O (loop.{name}); do that in an activity")

    return reject_call


for _name in vars(asyncio.AbstractEventLoop):
    if not _name.startswith("_") and not hasattr(WorkflowLoop, _name):
        setattr(WorkflowLoop, _name, _build_unsupported_method(_name))
