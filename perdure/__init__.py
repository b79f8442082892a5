"""A durable workflow engine on the Amazon SWF pattern.

`__init__.pyi` lists the public names. Each is imported on first use, to keep start-up fast.
"""

import ast
from importlib import import_module

# The stub is read now because a name's first use may be in workflow code, which must not do I/O.
_MODULE_BY_NAME = {
    alias.name: node.module
    for node in ast.parse(__spec__.loader.get_data(f"{__path__[0]}/__init__.pyi")).body
    if isinstance(node, ast.ImportFrom)
    for alias in node.names
}
__all__ = sorted(_MODULE_BY_NAME)


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("perdure")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'perdure' has no attribute {name!r}")
    if _MODULE_BY_NAME[name] == "perdure":
        return import_module(f"perdure.{name}")
    value = globals()[name] = getattr(import_module(_MODULE_BY_NAME[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
