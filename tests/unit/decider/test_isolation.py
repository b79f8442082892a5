"""What the decider changes in its process, and the structure of its imports."""

import ast
import asyncio
import json
import subprocess
import sys
from pathlib import Path

import perdure

SOURCE_DIRECTORY = Path(perdure.__file__).parent
ASYNCIO_PATCHES = {
    "asyncio.taskgroups.set",
    "asyncio.tasks.set",
    "asyncio.tasks._GatheringFuture.__hash__",
    "asyncio.tasks._GatheringFuture.set_exception",
    *(["asyncio.tasks._log_on_exception"] if hasattr(asyncio.tasks, "_log_on_exception") else []),
}
PRIVATE_ASYNCIO_NAMES = {
    *("_fut_waiter", "_must_cancel", "_log_traceback", "_exception", "_callbacks", "_state"),
    *("_children", "_cancel_requested", "_parent_task", "_waiters", "_ready", "_scheduled"),
    *(name for name in (*vars(asyncio), *vars(asyncio.tasks)) if name[0] == "_" != name[1]),
}


def list_process_changes(action):
    command = [sys.executable, "-m", "tests.unit.decider.process_state", action]
    return set(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))


def test_importing_every_module_changes_nothing_in_the_process():
    assert list_process_changes("import_every_module") == set()


def test_a_decider_patches_asyncio_when_it_starts():
    assert list_process_changes("start_decider") >= ASYNCIO_PATCHES


def test_a_replay_installs_only_the_documented_patches():
    assert list_process_changes("run_workflow") == ASYNCIO_PATCHES | {
        "logging.Logger.handle",
        "sys.monitoring",
        "sys.addaudithook",
        "threads",
        "os.register_at_fork",
        "SIGURG",
    }


def iter_private_asyncio_names(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        match node:
            case ast.Attribute(value=ast.Name(id="self")):
                pass
            case ast.Attribute(attr=name) | ast.Constant(value=str(name)) | ast.alias(name=name):
                if name in PRIVATE_ASYNCIO_NAMES:
                    yield name


def test_only_asyncio_compat_uses_private_asyncio_names():
    uses = {
        (path.relative_to(SOURCE_DIRECTORY).as_posix(), name)
        for path in SOURCE_DIRECTORY.rglob("*.py")
        for name in iter_private_asyncio_names(path)
    }
    assert {path for path, _ in uses} == {"decider/event_loop/asyncio_compat.py"}, uses
