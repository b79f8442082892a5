"""Qualified class names that are equal in every process and in every release."""

import sys
from pathlib import PurePath

# Maps the import path of each Perdure module that appears in stored data to its stored name.
# When one of these modules moves, change its key and keep its value.
STORED_MODULE_NAMES = {
    "perdure.shared.errors": "perdure.shared.errors",
    "perdure.shared.payloads.graph_values": "perdure.shared.graph_values",
    "perdure.activity_worker.execution.process_pool": "perdure.activity_worker.processes",
}
_IMPORT_PATHS = {stored: current for current, stored in STORED_MODULE_NAMES.items()}


def get_stored_module_name(name: str) -> str:
    """Returns the name under which stored data refers to the module `name`.

    A script is `__main__` in its own process, so it is stored under the name that imports it.
    """
    if name not in ("__main__", "__mp_main__"):
        return STORED_MODULE_NAMES.get(name, name)
    module = sys.modules.get(name)
    if (spec := getattr(module, "__spec__", None)) is not None:
        return str(spec.name)
    return PurePath(getattr(module, "__file__", None) or name).stem


def find_loaded_module(stored_name: str) -> object | None:
    """Returns the module that has this stored name, if it is loaded. Imports nothing."""
    if stored_name == get_stored_module_name("__main__"):
        return sys.modules.get("__main__")
    return sys.modules.get(_IMPORT_PATHS.get(stored_name, stored_name))


def get_stored_class_name(cls: type) -> str:
    return f"{get_stored_module_name(cls.__module__)}.{cls.__qualname__}"
