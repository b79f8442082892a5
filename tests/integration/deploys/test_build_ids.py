"""The default build id depends on the app's source, and on nothing else."""

import subprocess
import sys

import pytest

from perdure.shared.builds.announcement import create_announcement
from perdure.shared.definitions.app import App

APP = """\
import rates
from perdure import workflow
from shop.pricing import PRICE

@workflow.define
async def quote() -> int:
    return PRICE * rates.RATE
"""
FILES = {
    "shop/__init__.py": "",
    "shop/app.py": APP,
    "shop/pricing.py": "PRICE = 100\n",
    "rates.py": "RATE = 1\n",
}
PRINT_KEY = """
import sys
from perdure.shared.builds.announcement import create_announcement
from perdure.shared.definitions.app import App
print(create_announcement(App(sys.argv[1])).key)
"""


def compute_key(directory, changes=None, source="shop.app", **options):
    for name, text in (FILES | (changes or {})).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, **options)
    command = [sys.executable, "-c", PRINT_KEY, source]
    return subprocess.check_output(command, cwd=directory, text=True).strip()


@pytest.fixture(scope="module")
def key(tmp_path_factory):
    return compute_key(tmp_path_factory.mktemp("original"))


def test_the_directory_the_line_endings_and_unrelated_files_do_not_matter(key, tmp_path):
    unrelated = {"script.py": "print(1)\n", "shop/notes.txt": "", "shop/.hidden/x.py": ""}
    options = {"encoding": "utf-8-sig", "newline": "\r\n"}
    assert compute_key(tmp_path, unrelated, "shop/app.py", **options) == key


@pytest.mark.parametrize("name", ["shop/pricing.py", "rates.py"])
def test_a_constant_that_the_app_imports_matters(key, tmp_path, name):
    changed = compute_key(tmp_path, {name: FILES[name].replace("1", "2")})
    assert changed.partition("/")[0] != key.partition("/")[0]


NOTEBOOK_CELL = """
import functools
from perdure import workflow

def add_fee(function):
    {wraps}
    async def call_with_fee() -> int:
        return await function() + {fee}
    return call_with_fee

@workflow.define
@add_fee
async def quote() -> int:
    return {price}
"""


@pytest.mark.parametrize("wraps", ["@functools.wraps(function)", ""])
def test_an_edit_to_a_decorator_or_its_function_matters_without_a_source_file(wraps):
    def compute_cell_key(price, fee):
        namespace = {"__name__": "__main__"}
        exec(NOTEBOOK_CELL.format(wraps=wraps, price=price, fee=fee), namespace)
        return create_announcement(App(namespace["quote"])).key

    keys = [compute_cell_key(*values) for values in [(1, 2), (1, 2), (1, 3), (4, 2)]]
    assert keys[0] == keys[1]
    assert len(set(keys)) == 3
