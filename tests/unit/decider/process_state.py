"""As a script, prints as JSON the process-wide state that importing Perdure or running it changes.

It needs a new process, because patches cannot be undone.
"""

import asyncio
import gc
import importlib
import json
import logging
import os
import pkgutil
import signal
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor  # noqa: F401 (a lazy import, needed in snapshots)

# Third-party imports may install hooks too, so a call counts only if Perdure's own code makes it.
HOOK_FUNCTIONS = [(sys, "addaudithook"), (os, "register_at_fork")]
MONITORED_PACKAGES = {"asyncio", "logging", "threading", "concurrent", "time", "builtins"}

installed_hooks = []


def record_calls(module, name):
    original = getattr(module, name)

    def record_call(*args, **kwargs):
        if sys._getframe(1).f_globals["__name__"].startswith("perdure"):
            installed_hooks.append(f"{module.__name__}.{name}")
        return original(*args, **kwargs)

    setattr(module, name, record_call)


def snapshot_state(modules):
    state = {
        "sys.monitoring": [sys.monitoring.get_tool(tool_id) for tool_id in range(6)],
        "sys.settrace": (sys.gettrace(), sys.getprofile()),
        "sys.excepthook": (sys.excepthook, sys.unraisablehook, sys.get_asyncgen_hooks()),
        "sys.setrecursionlimit": (sys.getrecursionlimit(), sys.getswitchinterval()),
        "gc": (gc.isenabled(), gc.get_threshold(), list(gc.callbacks)),
        "os.environ": dict(os.environ),
        "logging.root": (logging.root.level, list(logging.root.handlers)),
        "threads": [thread.name for thread in threading.enumerate()],
        **{number.name: signal.getsignal(number) for number in signal.Signals},
        **dict.fromkeys(installed_hooks, True),
    }
    for module in modules:
        for name, value in vars(module).items():
            if callable(value):
                state[f"{module.__name__}.{name}"] = value
            is_defined_here = getattr(value, "__module__", None) == module.__name__
            if isinstance(value, type) and is_defined_here and value.__name__ == name:
                for member_name, member in vars(value).items():
                    if isinstance(member, types.FunctionType):
                        state[f"{module.__name__}.{name}.{member_name}"] = member
    return state


def import_every_module():
    import perdure

    for module in pkgutil.walk_packages(perdure.__path__, "perdure."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)


def start_decider():
    from perdure import testing

    async def open_environment():
        async with testing.environment():
            pass

    asyncio.run(open_environment())


def run_workflow():
    from tests.unit.decider.asyncio_stress import run_with_seed

    run_with_seed(0, verify=False)


if __name__ == "__main__":
    for hook_function in HOOK_FUNCTIONS:
        record_calls(*hook_function)
    monitored = [m for name, m in sys.modules.items() if name.split(".")[0] in MONITORED_PACKAGES]
    before = snapshot_state(monitored)
    globals()[sys.argv[1]]()
    after = snapshot_state(monitored)
    print(json.dumps(sorted(key for key in before | after if before.get(key) != after.get(key))))
