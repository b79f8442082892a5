"""Compares the names and signatures on the reference pages with the code."""

import dataclasses
import enum
import inspect
import re
from annotationlib import Format
from collections import Counter
from typing import Any, NamedTuple

import pytest

import perdure
from perdure import activity, schedules, testing, workflow
from perdure.cli.base import SETTING_FLAGS
from perdure.shared.config.settings import Settings
from perdure.shared.definitions.activities import ActivityDefinition, CallOptions
from perdure.shared.definitions.handlers import Update
from perdure.starter.client import Filters
from perdure.starter.schedules import Schedules
from perdure.starter.starts import StartOptions
from tests.integration.docs.pages import PAGES, load_page

# The module or class that each prefix in api.md refers to. The page lists all its public names.
OWNERS = {
    "perdure": perdure,
    "workflow": workflow,
    "activity": activity,
    "testing": testing,
    "schedules": schedules,
    "client": perdure.Client,
    "handle": perdure.Handle,
    "child": workflow.Handle,
    "saga": workflow.Saga,
    "graph": perdure.Graph,
    "Graph": perdure.Graph,
    "env": testing.Environment,
}
# Private classes, of which the page lists single methods.
PRIVATE_OWNERS = {"definition": ActivityDefinition, "method": Update}


class Entry(NamedTuple):
    """A name in the first column of a table in api.md."""

    owner: object
    name: str
    parameters: str  # in parentheses, or empty if the page shows no signature
    is_awaited: bool
    description: str

    @property
    def target(self):
        return getattr(self.owner, self.name)


ENTRIES = [
    Entry((OWNERS | PRIVATE_OWNERS)[prefix], name, parameters, marker == "await ", description)
    for cell, description in load_page("api").rows
    for marker, prefix, name, parameters in re.findall(r"`(@|await )?(\w+)\.(\w+)(\(.*?\))?`", cell)
]


def list_public_names(owner):
    if inspect.ismodule(owner):
        return {name for name in owner.__all__ if not inspect.ismodule(getattr(owner, name))}
    return {name for name in vars(owner) if not name.startswith("_")}


def find_undocumented(names, text):
    return {name for name in names if not re.search(rf"`{name}[`(=]", text)}


def list_parameters(function):
    """Returns the name, kind and default of each parameter except `self`, in order."""
    signature = inspect.signature(function, annotation_format=Format.STRING)
    return [
        (parameter.name, parameter.kind, parameter.default)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]


def check_signature(function, parameters):
    """Asserts that `parameters`, such as "(id, *, limit=None)", is the signature of `function`."""
    documented = eval(f"lambda {parameters[1:-1]}: None", {"Any": Any})
    assert list_parameters(documented) == list_parameters(function), function


@pytest.mark.parametrize("prefix", OWNERS)
def test_every_public_name_is_listed_and_no_other(prefix):
    owner = OWNERS[prefix]
    assert {entry.name for entry in ENTRIES if entry.owner is owner} == list_public_names(owner)


def test_every_function_has_a_signature_that_matches_the_code():
    for entry in ENTRIES:
        if entry.parameters:
            check_signature(entry.target, entry.parameters)
        else:
            assert inspect.isclass(entry.target) or not callable(entry.target), entry.name


def test_every_coroutine_function_is_shown_with_await():
    for entry in ENTRIES:
        assert entry.is_awaited or not inspect.iscoroutinefunction(entry.target), entry.name


def test_methods_in_the_description_of_a_class_match_the_code():
    for entry in ENTRIES:
        if inspect.isclass(entry.target):
            for name, parameters in re.findall(r"`(\w+)(\(.*?\))`", entry.description):
                check_signature(getattr(entry.target, name), parameters)


def test_schedule_operations_match_the_code():
    cells = " ".join(row[0] for row in load_page("schedules").rows)
    signatures = dict(re.findall(r"`(\w+)(\(.*?\))`", cells))
    assert signatures.keys() == list_public_names(Schedules)
    for name, parameters in signatures.items():
        check_signature(getattr(Schedules, name), parameters)


def test_records_list_their_fields():
    for entry in ENTRIES:
        record = entry.target
        if isinstance(record, enum.EnumType):
            fields = {member.value for member in record}
        elif dataclasses.is_dataclass(record) and not entry.parameters:
            fields = list_public_names(record)
        elif hasattr(record, "__struct_fields__"):
            fields = list_public_names(record) & {*record.__struct_fields__}
        else:
            continue
        assert not find_undocumented(fields, entry.description), entry.name


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("activities", CallOptions.__optional_keys__),
        ("client", StartOptions.__optional_keys__ | Filters.__optional_keys__),
        ("schedules", list_public_names(Schedules)),
    ],
    ids=["activities", "client", "schedules"],
)
def test_guides_list_their_options(name, options):
    assert not find_undocumented(options, load_page(name).text)


def test_every_setting_is_listed_once():
    variables = {f"PERDURE_{name.upper()}" for name in Settings.__struct_fields__}
    rows = load_page("settings").rows
    listed = [row[0].strip("`") for row in rows if row[0].startswith("`PERDURE_")]
    assert Counter(listed) == Counter(variables)
    flagged = {f"PERDURE_{flag[2:].upper().replace('-', '_')}" for flag in SETTING_FLAGS}
    assert variables - flagged == {"PERDURE_SWF_KEYS", "PERDURE_TOKENS"}
    for page in PAGES:
        assert set(re.findall(r"PERDURE_(?!TEST_|ATTEMPT)[A-Z_]+", page.text)) <= variables, (
            page.name
        )
