import re

import pytest

from tests.integration.docs.pages import PAGES, README, Page
from tests.support.processes import CHECKOUT

CONTRIBUTING = Page(CHECKOUT / "CONTRIBUTING.md")


@pytest.mark.parametrize("page", [*PAGES, CONTRIBUTING], ids=lambda page: page.name)
def test_link_targets_exist(page):
    for link in page.links:
        file, _, anchor = link.partition("#")
        target = page.path.parent / file if file else page.path
        assert target.exists(), link
        assert not anchor or anchor in Page(target).anchors, link


def test_the_readme_lists_every_page():
    assert {f"docs/{page.path.name}" for page in PAGES[1:]} - set(README.links) == set()


@pytest.mark.parametrize(
    "page", [CONTRIBUTING, Page(CHECKOUT / "docs/architecture.md")], ids=["guide", "design"]
)
def test_source_paths_exist(page):
    paths = re.findall(r"`([\w/]+/\w+\.py)`", page.text)
    assert paths
    for path in paths:
        assert (CHECKOUT / path).exists() or (CHECKOUT / "perdure" / path).exists(), path
