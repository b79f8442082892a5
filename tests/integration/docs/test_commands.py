"""Every `perdure ...` in the manual is a command that the real CLI has."""

import re
from contextvars import Context

import click
import pytest

from perdure.cli import main
from tests.integration.docs.pages import PAGES, Command, load_page


def resolve_command(argv):
    """Returns the command that `argv` names, and its remaining arguments."""
    command = main
    while isinstance(command, click.Group) and argv and not argv[0].startswith("-"):
        command, name, argv = command.get_command(None, argv[0]), argv[0], argv[1:]
        assert command, f"there is no command {name}"
    return command, argv


def check_synopsis(text):
    """A synopsis has placeholders and alternatives, so only its names and flags can be checked."""
    names = re.match(r"(?:[a-z|-]+(?: |$)){0,2}", text)[0].split()
    for command_name in names[0].split("|") if names else [None]:
        command, _ = resolve_command([command_name, *names[1:]] if command_name else [])
        known_flags = {flag for param in command.params for flag in param.opts} | {"--help"}
        assert set(re.findall(r"--[a-z-]+", text)) <= known_flags, text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse(page):
    for step in page.steps:
        if isinstance(step, Command) and re.search(r"^perdure | coordinator perdure ", step.line):
            argv = Command(step.line.partition(" < ")[0], []).argv
            command, arguments = resolve_command(argv[argv.index("perdure") + 1 :])
            Context().run(
                command.make_context, command.name, arguments
            )  # `--context` sets variables
    for span in page.code_spans:
        if span.startswith("perdure "):
            check_synopsis(span.removeprefix("perdure "))


def test_the_command_line_page_lists_every_command():
    cells = [row[0] for row in load_page("cli").rows]
    spans = [span for cell in cells for span in re.findall(r"`([a-z].*?)`", cell)]
    commands = set(main.list_commands(None))
    assert commands - {span.split()[0] for span in spans} == set()
    for span in spans:
        if span.split()[0] in commands:
            check_synopsis(span)
