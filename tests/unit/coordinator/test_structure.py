"""Checks the structure of the coordinator's source."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from perdure import coordinator

ROOT = Path(coordinator.__file__).parent
PREFIX = "perdure.coordinator."
RULE_PATHS = sorted(ROOT.glob("rules/[a-z]*.py"))

CHANGE_TRACKING_NAMES = {"changes", "mark_changed", "edit_run", "set_run", "setattr"}
MUTATING_METHODS = {"append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}
# Collections that are never stored, so a change to them need not be recorded.
TRANSIENT_COLLECTIONS = {
    *("state.waiters", "state.updates", "state.queries", "state.deferred_inputs"),
    *("state.context.query_tasks", "state.context.past_run_lookups"),
}


def is_stored_collection(node):
    return isinstance(node, ast.Attribute) and ast.unparse(node) not in TRANSIENT_COLLECTIONS


def is_direct_mutation(node):
    match node:
        case ast.Attribute(ctx=ast.Store() | ast.Del()):
            return True
        case ast.Subscript(collection, ctx=ast.Store() | ast.Del()):
            return is_stored_collection(collection)
        case ast.Call(ast.Attribute(collection, method)) if method in MUTATING_METHODS:
            return is_stored_collection(collection)
        case ast.Attribute(attr=name) | ast.Name(name) | ast.alias(name):
            return name in CHANGE_TRACKING_NAMES
    return False


def find_direct_mutations(source):
    return [ast.unparse(node) for node in ast.walk(ast.parse(source)) if is_direct_mutation(node)]


@pytest.mark.parametrize("path", RULE_PATHS, ids=lambda path: path.stem)
def test_a_rule_changes_state_only_through_the_state_package(path):
    assert find_direct_mutations(path.read_text()) == []


@pytest.mark.parametrize(
    "source",
    [
        "task.attempt += 1",
        "count, state.run.status = 1, 2",
        "del state.items[1]",
        "result.closing_events.pop(0)",
        "state.mark_changed(task)",
    ],
)
def test_a_direct_mutation_is_detected(source):
    assert find_direct_mutations(source)


def test_every_rule_module_has_unit_tests():
    test_directory = Path(__file__).with_name("rules")
    assert [p.name for p in RULE_PATHS if not (test_directory / f"test_{p.name}").exists()] == []


def list_imports(path):
    """Includes imports in functions and under `TYPE_CHECKING`, and yields imported names too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import, which this test cannot resolve"
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


@pytest.mark.parametrize("depth", [1, 2], ids=["subpackages", "modules"])
def test_imports_have_no_cycle(depth):
    graph = {}
    for path in ROOT.rglob("*.py"):
        importer = path.relative_to(ROOT).with_suffix("").parts[:depth]
        names = [
            name.removeprefix(PREFIX) for name in list_imports(path) if name.startswith(PREFIX)
        ]
        imported = {tuple(name.split(".")[:depth]) for name in names}
        graph.setdefault(importer, set()).update(imported - {importer})
    TopologicalSorter(graph).prepare()  # raises CycleError
