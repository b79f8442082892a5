"""Detects that a definition that this process serves has been replaced, as in a notebook."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from perdure.shared.definitions.activities import ActivityDefinition
from perdure.shared.definitions.app import App
from perdure.shared.definitions.discovery import (
    get_namespace,
    get_target,
    iter_originals,
    list_definitions,
)
from perdure.shared.definitions.workflows import Definition, find_workflow
from perdure.shared.definitions.wrappers import iter_functions
from perdure.shared.errors import AppError

_checks_by_store: dict[object, list[RedefinitionCheck]] = {}


class RedefinitionCheck:
    def __init__(self, app: App) -> None:
        self._workflows = app.workflows
        self._peers = [self]
        # The global variables that hold a served definition. Workflow code looks them up by name.
        self._bindings: list[tuple[dict[str, Any], str, object, Definition]] = [
            (namespace, original.__name__, target, definition)
            for definition in app.definitions
            for original in iter_originals(definition)
            if (namespace := get_namespace(original)).get(original.__name__)
            is (target := get_target(definition))
        ]

    @contextmanager
    def join_engines(self, store_key: object) -> Iterator[None]:
        """While the block runs, other engines with this `store_key` check this one's activities."""
        self._peers = _checks_by_store.setdefault(store_key, [])
        self._peers.append(self)
        try:
            yield
        finally:
            self._peers.remove(self)
            if not self._peers:
                del _checks_by_store[store_key]

    def check_start(self, workflow: object) -> None:
        """Raises `AppError` if starting `workflow` could run code that the caller has replaced."""
        if (declared := find_workflow(workflow)) and declared is not workflow:
            bound = self._workflows.get((declared.name, declared.version))
            if bound and bound.target is not None and bound.target is not workflow:
                _reject_start(bound, "this engine")
        for check in self._peers:
            for served, current in check._iter_redefinitions():
                if check is self and get_target(served) is not workflow:
                    _reject_start(served, "this engine")
                # A new run goes to the newest engine, but an activity goes to any.
                if isinstance(served, ActivityDefinition) and _differs_in_code(served, current):
                    _reject_start(served, "another engine in this process")

    def _iter_redefinitions(self) -> Iterator[tuple[Definition, Definition]]:
        for namespace, name, target, served in self._bindings:
            if namespace.get(name) is not target:
                for current in list_definitions(namespace.get(name)):
                    is_same_key = (current.name, current.version) == (served.name, served.version)
                    if is_same_key and get_target(current) is not target:
                        yield served, current


def _differs_in_code(served: Definition, current: Definition) -> bool:
    def list_code(definition: Definition) -> list[object]:
        functions = iter_functions(definition.function)
        return [(f.__code__, repr(f.__defaults__), repr(f.__kwdefaults__)) for f in functions]

    return list_code(served) != list_code(current)


def _reject_start(served: Definition, engine: str) -> NoReturn:
    raise AppError(
        f"{repr(served).strip('<>')} has another definition than the one that {engine} runs; "
        "after redefining it, exit that perdure.embedded() and enter it again"
    )
