"""Parses the manual's pages into code blocks, commands, links and table rows."""

import re
import shlex
from dataclasses import dataclass
from itertools import pairwise

from markdown_it import MarkdownIt

from tests.support.processes import CHECKOUT


@dataclass
class Command:
    line: str
    expected_output: list[str]  # the lines that the page shows below the command

    @property
    def argv(self):
        return shlex.split(self.line, comments=True)


class Page:
    def __init__(self, path):
        self.path = path
        self.name = path.stem
        self.text = path.read_text()
        self._tokens = MarkdownIt().enable("table").parse(self.text)
        self._inline = [child for token in self._tokens for child in token.children or ()]

    @property
    def steps(self):
        """The source of each Python block, and each command of a shell block, in order."""
        for token in self._tokens:
            if token.info == "python":
                yield token.content
            elif token.info in ("sh", "console"):
                yield from _parse_commands(token.content, has_prompts=token.info == "console")

    @property
    def code_spans(self):
        return [child.content for child in self._inline if child.type == "code_inline"]

    @property
    def links(self):
        targets = (child.attrs.get("href") or child.attrs.get("src") for child in self._inline)
        return [target for target in targets if target and "://" not in target]

    @property
    def anchors(self):
        """The headings' anchors, as GitHub generates them."""
        titles = (
            token.content
            for previous, token in pairwise(self._tokens)
            if previous.type == "heading_open"
        )
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    @property
    def rows(self):
        """The cells of each row in the tables' bodies."""
        rows = []
        for previous, token in pairwise(self._tokens):
            if token.type == "tr_open":
                rows.append([])
            elif previous.type == "td_open":
                rows[-1].append(token.content)
        return [row for row in rows if row]


def _parse_commands(block, has_prompts):
    commands = []
    for line in block.replace("\\\n", "").splitlines():
        if line.startswith("$ ") or not has_prompts:
            commands.append(Command(line.removeprefix("$ ").strip(), []))
        else:
            commands[-1].expected_output.append(line)
    return [command for command in commands if command.argv]


def load_page(name):
    return Page(CHECKOUT / "docs" / f"{name}.md")


README = Page(CHECKOUT / "README.md")
PAGES = [README, *map(Page, sorted((CHECKOUT / "docs").glob("*.md")))]
