"""A program that imports the worker and telemetry, and prints the global state that changed."""

import atexit
import concurrent.futures.thread  # noqa: F401
import importlib
import json
import logging
import os
import pkgutil
import signal
import sys
import threading

# Libraries are imported before the first snapshot, so that only Perdure's effects are listed.
LIBRARIES = [
    "asyncio",
    "concurrent.futures.process",
    "http.server",
    "msgspec",
    "multiprocessing.connection",
    "opentelemetry.sdk.trace.export",
    "prometheus_client",
    "psutil",
]


def snapshot_attributes():
    """Returns the callable attributes of the loaded standard modules and of their classes."""
    attributes = {}
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] in sys.stdlib_module_names:
            for name, value in list(vars(module).items()):
                attributes[f"{module_name}.{name}"] = value
                for member, member_value in vars(value).items() if isinstance(value, type) else ():
                    attributes[f"{module_name}.{name}.{member}"] = member_value
    return {name: value for name, value in attributes.items() if callable(value)}


def snapshot_settings():
    root = logging.getLogger()
    return {
        "threads": threading.enumerate(),
        "signal handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "root logger": (root.level, [*root.handlers], [*root.filters]),
        "environment": dict(os.environ),
        "exit handlers": atexit._ncallbacks(),
        "import system": ([*sys.path], [*sys.meta_path]),
        "metrics": {metric.name for metric in sys.modules["prometheus_client"].REGISTRY.collect()},
        "tracer provider": sys.modules["opentelemetry.trace"].get_tracer_provider(),
    }


def import_perdure():
    importlib.import_module("perdure.activity")
    for package_name in ("perdure.activity_worker", "perdure.telemetry"):
        package = importlib.import_module(package_name)
        for module in pkgutil.walk_packages(package.__path__, f"{package_name}."):
            importlib.import_module(module.name)


def main():
    for name in LIBRARIES:
        importlib.import_module(name)
    before = snapshot_settings() | snapshot_attributes()
    import_perdure()
    if "--install" in sys.argv:
        from perdure.activity_worker.execution import patches

        patches.install_thread_patches()
        patches.install_process_patches()
    after = snapshot_settings() | snapshot_attributes()
    print(json.dumps([name for name, value in before.items() if after.get(name) != value]))


if __name__ == "__main__":
    main()
