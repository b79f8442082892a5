"""Adds the threads, executor jobs, tasks and processes that an activity starts to its attempt.

A worker installs these patches when it starts. They do not affect code outside an activity.
docs/activities.md gives the reason for each.
"""

import asyncio
import multiprocessing.process
import os
import shlex
import subprocess
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures.process import ProcessPoolExecutor
from enum import Enum, auto
from functools import cache, partial, wraps
from types import BuiltinFunctionType, FrameType, ModuleType
from typing import Any

from perdure.activity_worker.execution.attempt import Attempt, Stage, Subtask
from perdure.activity_worker.execution.context_propagation import attempt_var
from perdure.activity_worker.execution.process_trees import MARKER_VARIABLE
from perdure.activity_worker.execution.subprocess_set import SubprocessSet
from perdure.activity_worker.execution.thread_jobs import ThreadJob, list_blocked_thread_ids

CREATOR_ATTRIBUTE = "_perdure_attempt"
POPEN_ENV_INDEX = 10  # of the positional parameter `env`
LIBRARY_DIRECTORIES = ("site-packages", "dist-packages")
# These modules only call an activity's code, so what starts directly under them is the activity's.
CALLING_MODULES = (
    __name__,
    ThreadJob.__module__,
    "perdure.activity_worker.execution.invocation",
    "perdure.activity_worker.execution.interception",
    "perdure.shared.definitions.",
)
# Their threads run no user code, and must survive to report that a subprocess has exited.
SUPERVISING_MODULES = ("asyncio.", "concurrent.futures.", "multiprocessing.queues")

type Function = Callable[..., Any]


class Caller(Enum):
    APP = auto()
    LIBRARY = auto()
    ENGINE = auto()  # such as a client that the activity uses


def find_caller(frame: FrameType) -> tuple[FrameType, str]:
    """Returns the innermost frame that is not in the standard library, and its module's name."""
    while True:
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in sys.stdlib_module_names or frame.f_back is None:
            return frame, module
        frame = frame.f_back


def _classify_caller(attempt: Attempt, frame: FrameType) -> Caller:
    frame, module = find_caller(frame)
    if (package := module.partition(".")[0]) == "perdure":
        return Caller.APP if module.startswith(CALLING_MODULES) else Caller.ENGINE
    app_module = getattr(attempt.activity.definition.function, "__module__", "")
    is_installed = any(name in frame.f_code.co_filename for name in LIBRARY_DIRECTORIES)
    is_library = is_installed and package != app_module.partition(".")[0]
    return Caller.LIBRARY if is_library else Caller.APP


def _patch(owner: Any, name: str, call_in_attempt: Function) -> None:
    """Inside an attempt, `call_in_attempt` gets the original, the attempt and the arguments."""
    original = getattr(owner, name)

    @wraps(original)
    def call_patched(*args: Any, **kwargs: Any) -> Any:
        if (attempt := attempt_var.get()) is None:
            return original(*args, **kwargs)
        if attempt.stage is Stage.ENDED or (
            _classify_caller(attempt, sys._getframe(1)) is Caller.ENGINE
        ):
            with attempt_var.set(None):
                return original(*args, **kwargs)
        return call_in_attempt(original, attempt, *args, **kwargs)

    setattr(owner, name, call_patched)


@cache
def install_thread_patches() -> None:
    _patch(threading.Thread, "start", _start_thread)
    _patch(ThreadPoolExecutor, "submit", _submit_to_thread_pool)


@cache
def install_process_patches() -> None:
    _patch(subprocess.Popen, "__init__", _open_subprocess)
    _patch_os_functions()
    _patch(multiprocessing.process.BaseProcess, "start", _start_process)
    _patch(ProcessPoolExecutor, "__init__", _create_process_pool)
    _patch(ProcessPoolExecutor, "submit", _submit_to_process_pool)


def _patch_os_functions() -> None:
    """Also replaces the names that modules have already bound with `from os import`."""
    calls: dict[str, Function] = {"system": _run_shell_command}
    calls |= dict.fromkeys(("fork", "forkpty"), _fork_process)
    calls |= dict.fromkeys(("posix_spawn", "posix_spawnp"), _spawn_process)
    names = {getattr(os, name): name for name in calls}
    for name, call_in_attempt in calls.items():
        _patch(os, name, call_in_attempt)
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and module.__name__ != os.name:
            for alias, value in list(vars(module).items()):
                if type(value) is BuiltinFunctionType and value in names:
                    setattr(module, alias, getattr(os, names[value]))


def install_loop_patches(loop: asyncio.AbstractEventLoop) -> None:
    factory = loop.get_task_factory()
    if getattr(factory, "func", None) is not _create_task:
        loop.set_task_factory(partial(_create_task, factory))
        for name in ("call_later", "call_at"):
            setattr(loop, name, partial(_schedule_callback, getattr(loop, name)))


# Threads


def _start_thread(start: Function, attempt: Attempt, thread: threading.Thread) -> None:
    frame = sys._getframe(2)
    # A library's daemon thread, such as a connection pool's, also serves later attempts.
    is_shared = frame.f_globals.get("__name__", "").startswith(SUPERVISING_MODULES) or (
        thread.daemon and _classify_caller(attempt, frame) is Caller.LIBRARY
    )
    job, run = None if is_shared else ThreadJob(attempt, is_background=True), thread.run

    def run_in_attempt() -> None:
        vars(thread).pop("run", None)
        attempt_var.set(attempt)
        if job is None:
            run()
            return
        try:
            job.run(run)
        except asyncio.CancelledError:
            if not attempt.cancelled:
                raise

    vars(thread)["run"] = run_in_attempt
    try:
        start(thread)
    except RuntimeError:
        vars(thread).pop("run", None)
        if job is not None:
            job.detach()
        raise


def _submit_to_thread_pool(
    submit: Function,
    attempt: Attempt,
    pool: ThreadPoolExecutor,
    function: Function,
    /,
    *args: Any,
    **kwargs: Any,
) -> Future[Any]:
    # A pool with its own worker context runs jobs in another interpreter, which has no attempts.
    if pool.prepare_context.__code__ is not ThreadPoolExecutor.prepare_context.__code__:
        return _submit_to_shared_pool(RemoteJob(attempt), submit, pool, function, *args, **kwargs)
    # asyncio's default pool is small, so a few hung sockets would block every other attempt's jobs.
    if (blocked_ids := list_blocked_thread_ids()) and pool._thread_name_prefix == "asyncio":
        pool._threads = {thread for thread in pool._threads if thread.ident not in blocked_ids}
    job = ThreadJob(attempt)
    call = partial(function, *args, **kwargs)
    return _submit_to_shared_pool(job, submit, pool, _run_pool_job, job, call)


def _run_pool_job(job: ThreadJob, call: Function) -> Any:
    with attempt_var.set(job.attempt):
        return job.run(call)


def _submit_to_shared_pool(
    subtask: Subtask, submit: Function, /, *args: Any, **kwargs: Any
) -> Future[Any]:
    """The threads and processes that the pool starts here serve any attempt, and belong to none."""
    try:
        with attempt_var.set(None):
            future: Future[Any] = submit(*args, **kwargs)
    except Exception:
        subtask.detach()
        raise
    if isinstance(subtask, RemoteJob):
        subtask.future = future
    future.add_done_callback(subtask.detach)
    return future


class RemoteJob(Subtask):
    """A job in a shared pool of processes or interpreters. Once it has started, it is awaited."""

    future: Future[Any] | None = None

    def interrupt(self, is_final: bool) -> None:
        if self.future is not None:
            self.future.cancel()


# Processes


def _open_subprocess(
    init: Function, attempt: Attempt, popen: Any, *args: Any, **kwargs: Any
) -> None:
    processes = SubprocessSet.get_or_create(attempt)
    if len(args) <= POPEN_ENV_INDEX:
        kwargs["env"] = _add_marker(kwargs.get("env"), processes)
    init(popen, *args, **kwargs)
    processes.add_process(popen.pid)


def _run_shell_command(system: Function, attempt: Attempt, command: Any) -> Any:
    marker, script = SubprocessSet.get_or_create(attempt).marker, shlex.quote(os.fsdecode(command))
    return system(f"export {MARKER_VARIABLE}={marker}; exec /bin/sh -c {script}")


def _fork_process(fork: Function, attempt: Attempt) -> Any:
    processes, result = SubprocessSet.get_or_create(attempt), fork()
    if pid := result[0] if isinstance(result, tuple) else result:
        processes.add_process(pid)
    else:
        os.environ[MARKER_VARIABLE] = processes.marker
    return result


def _spawn_process(
    spawn: Function, attempt: Attempt, path: Any, argv: Any, env: Any, /, **options: Any
) -> int:
    processes = SubprocessSet.get_or_create(attempt)
    pid: int = spawn(path, argv, _add_marker(env, processes), **options)
    processes.add_process(pid)
    return pid


def _add_marker(env: Any, processes: SubprocessSet) -> dict[Any, Any]:
    return {**(os.environ if env is None else env), MARKER_VARIABLE: processes.marker}


def _start_process(start: Function, attempt: Attempt, process: Any) -> None:
    processes = SubprocessSet.get_or_create(attempt)
    start(process)
    processes.add_process(process.pid)


def _create_process_pool(
    init: Function, attempt: Attempt, pool: Any, *args: Any, **kwargs: Any
) -> None:
    init(pool, *args, **kwargs)
    setattr(pool, CREATOR_ATTRIBUTE, attempt.task.task_token)


def _submit_to_process_pool(
    submit: Function, attempt: Attempt, pool: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if getattr(pool, CREATOR_ATTRIBUTE, None) == attempt.task.task_token:
        return submit(pool, *args, **kwargs)  # `_start_process` adds the pool's processes.
    return _submit_to_shared_pool(RemoteJob(attempt), submit, pool, *args, **kwargs)


# Timers


def _schedule_callback(schedule: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Only the app's own timers belong to the attempt, and not those of asyncio or a library."""
    if (attempt := attempt_var.get()) is not None and len(args) > 1:
        frame = sys._getframe(1)
        is_direct_call = find_caller(frame)[0] is frame and frame.f_globals is not globals()
        if is_direct_call and _classify_caller(attempt, frame) is Caller.APP:
            args = args[0], _call_unless_stopped, attempt, *args[1:]
    return schedule(*args, **kwargs)


def _call_unless_stopped(attempt: Attempt, callback: Function, *args: Any) -> None:
    if not (attempt.cancelled and attempt.stage is Stage.ENDED):
        callback(*args)


# Tasks


class ChildTask(Subtask):
    task: asyncio.Task[Any]

    def is_cleaning_up(self) -> bool:
        return bool(self.task.cancelling())

    def interrupt(self, is_final: bool) -> None:
        if is_final or not self.task.cancelling():
            self.task.cancel()


def _create_task(
    factory: Function | None, loop: asyncio.AbstractEventLoop, coro: Any, **options: Any
) -> Any:
    attempt = attempt_var.get()
    create = partial(factory, loop) if factory else partial(asyncio.Task, loop=loop)
    if attempt is None or not asyncio.iscoroutine(coro):
        return create(coro, **options)
    task = create(_convert_exit(coro), **options)
    task.add_done_callback(lambda _: coro.close())  # The task may be cancelled before it starts.
    # A library's task, such as a connection's reader, also serves later attempts.
    frame = sys._getframe(1)
    if attempt.stage is Stage.RUNNING and _classify_caller(attempt, frame) is Caller.APP:
        subtask = ChildTask(attempt, is_background=not _is_called_by_gather(frame))
        subtask.task = task
        task.add_done_callback(subtask.detach)
    return task


def _is_called_by_gather(frame: FrameType) -> bool:
    while frame.f_back and frame.f_back.f_globals.get("__name__", "").startswith("asyncio."):
        frame = frame.f_back
    return frame.f_code is asyncio.gather.__code__


async def _convert_exit(coro: Coroutine[Any, Any, Any]) -> Any:
    """asyncio lets these two exceptions stop the event loop, which would end every attempt."""
    try:
        return await coro
    except (SystemExit, KeyboardInterrupt) as error:
        raise RuntimeError(f"a task of this activity raised {error!r}") from error
