"""Derives the build of an app: its id, its key, and the manifest of what its code accepts."""

import inspect
import sys
from collections.abc import Iterator
from compression import zstd
from contextlib import suppress
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import msgspec

from perdure.shared.builds.source_files import (
    compute_digest,
    hash_libraries,
    hash_sources,
    pin_sources,
)
from perdure.shared.definitions import ActivityDefinition, WorkflowDefinition
from perdure.shared.definitions.app import App
from perdure.shared.definitions.discovery import list_definitions
from perdure.shared.definitions.workflows import Definition
from perdure.shared.definitions.wrappers import has_type, iter_functions
from perdure.shared.errors import AppError
from perdure.shared.payloads.signature import Signature, describe_classes
from perdure.shared.protocol.builds import Announcement, Manifest, SignatureKey

_PLAIN_TYPES = (bool, int, float, str, bytes, type(None))


def create_announcement(app: App, build_id: str | None = None) -> Announcement:
    """The default for `build_id` is the digest of the app's source files."""
    source_digest, roots = hash_sources(app.modules)
    pin_sources(app.modules, roots)
    referenced, classes = _scan_modules(app.modules, roots)
    # A decider calls activities that it does not serve, and a mock stands for its original.
    originals: dict[tuple[type, str, str], Signature] = {}
    signatures: dict[SignatureKey, Signature] = {}
    for definition in (*app.definitions, *referenced):
        identity = type(definition), definition.name, definition.version
        if originals.setdefault(identity, definition.signature) is definition.signature:
            signatures.update(_iter_signatures(definition))
    manifests = {key: signatures[key].build_manifest() for key in sorted(signatures)}
    manifest, encode = Manifest(manifests, describe_classes(classes)), msgspec.msgpack.encode
    # The functions can differ while the files are equal, as in a notebook.
    functions = sorted(_hash_function(f) for d in app.definitions for f in _iter_functions(d))
    code_digest = compute_digest(
        source_digest.encode(), encode(manifest), *map(str.encode, functions)
    )
    # Replay compares options under one key, and a definition may read them from the environment.
    options = sorted({ascii(definition.spec) for definition in (*app.definitions, *referenced)})
    options += [type(interceptor).__qualname__ for interceptor in app.interceptors]
    key_digest = compute_digest(*map(str.encode, (code_digest, hash_libraries(), *options)))
    key = f"{build_id or source_digest}/{key_digest[:8]}"
    for (name, version), activity in app.activities.items():
        manifest.activities.setdefault(name, {})[version] = activity.spec
    return Announcement(key, code_digest, zstd.compress(encode(manifest)))


def _scan_modules(
    app_modules: list[ModuleType], roots: set[Path]
) -> tuple[list[Definition], list[type]]:
    """Returns the definitions and classes of the app's modules and of those that they refer to."""

    def is_in_app(module: object) -> bool:
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        path = Path(file).resolve() if isinstance(file, str) else Path()
        return not roots.isdisjoint((path, *path.parents))

    modules, visited = list(app_modules), set(map(id, app_modules))
    definitions: list[Definition] = []
    classes: dict[type, None] = {}
    for module in modules:  # grows while it is iterated
        for value in list(vars(module).values()):
            with suppress(AppError):  # the app does not serve it, or it would not have loaded
                definitions += [d for d in list_definitions(value) if d.function is not None]
            if has_type(value, type) and value.__module__ == module.__name__:
                classes[value] = None
            if has_type(value, type | FunctionType | ActivityDefinition):
                value = sys.modules.get(value.__module__)
            if type(value) is ModuleType and id(value) not in visited:
                visited.add(id(value))
                modules += [value] if is_in_app(value) else []
    return definitions, sorted(classes, key=lambda cls: cls.__qualname__)


def _iter_signatures(definition: Definition) -> Iterator[tuple[SignatureKey, Signature]]:
    name, version = definition.name, definition.version
    if isinstance(definition, ActivityDefinition):
        yield SignatureKey("activity", name, version), definition.signature
        return
    yield SignatureKey("workflow", name, version), definition.signature
    for handlers in (definition.signals, definition.queries, definition.updates):
        for handler in handlers.values():
            yield SignatureKey(handler.kind, handler.name, version, name), handler.signature


def _iter_functions(definition: Definition) -> Iterator[FunctionType]:
    members: list[Any] = [definition.function]
    if isinstance(definition, WorkflowDefinition) and definition.cls is not None:
        members += (m for cls in definition.cls.__mro__[:-1] for m in vars(cls).values())
    for member in members:
        functions = list(iter_functions(member))
        if any(map(_is_interactive, functions)):
            yield from functions  # A decorator in a notebook is in no source file.
        # Otherwise decorators are skipped: one may capture a value that differs in each process.
        elif type(member) is FunctionType and type(inner := inspect.unwrap(member)) is FunctionType:
            yield inner


def _is_interactive(function: FunctionType) -> bool:
    namespace = function.__globals__
    return namespace.get("__name__") == "__main__" and "__file__" not in namespace


def _hash_function(function: FunctionType) -> str:
    captured = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
    values = [v for v in (*captured, *(function.__defaults__ or ())) if type(v) in _PLAIN_TYPES]
    return compute_digest(_hash_code(function.__code__).encode(), ascii(values).encode())


def _hash_code(code: CodeType) -> str:
    constants = [
        _hash_code(c) if type(c) is CodeType else ascii(c) if type(c) in _PLAIN_TYPES else ""
        for c in code.co_consts
    ]
    return compute_digest(code.co_code, ascii((code.co_names, constants)).encode())
