import subprocess
import sys

import pytest

from perdure import AppError, activity
from perdure.shared.definitions.app import App

SHOP_SOURCE = """
from perdure import activity, workflow

@activity.define(timeout=5)
async def charge(cents: int) -> str:
    return __name__

urgent = charge.with_options(priority=9)
remote = activity.named("remote")

@workflow.define(name="check-out")
async def checkout(): ...
"""


@pytest.fixture(autouse=True)
def isolated_imports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_file_is_loaded_once_by_name_or_path(tmp_path):
    path = write_file(tmp_path / "shop.py", SHOP_SOURCE)
    app = App("shop", "shop.py", path)
    assert list(app.activities) == [("charge", "")]
    assert app.activities["charge", ""].spec.priority == 0
    assert app.get_workflow("check-out") is app.get_workflow("checkout")
    assert App(app, *app.sources).activities == app.activities
    with pytest.raises(AppError, match="'refund' is unknown; the app has check-out"):
        app.get_workflow("refund")


def test_a_file_in_a_package_can_use_relative_imports(tmp_path):
    write_file(tmp_path / "src/store/__init__.py", "")
    write_file(tmp_path / "src/store/steps.py", SHOP_SOURCE)
    write_file(tmp_path / "src/store/main.py", "from .steps import charge")
    assert App("src/store/main.py").activities["charge", ""].__module__ == "store.steps"


def test_files_may_share_a_name_with_each_other_or_the_standard_library(tmp_path):
    write_file(tmp_path / "a/email.py", SHOP_SOURCE)
    write_file(
        tmp_path / "b/email.py",
        SHOP_SOURCE.replace("charge", "refund").replace("check-out", "other"),
    )
    assert len(App("a/email.py", "b/email.py").activities) == 2
    assert __import__("email").message_from_string


def test_duplicate_names_are_rejected_with_both_locations(tmp_path):
    write_file(tmp_path / "one.py", SHOP_SOURCE)
    write_file(tmp_path / "two.py", SHOP_SOURCE)
    with pytest.raises(AppError, match=r"named 'charge', at one\.py:4 and two\.py:4"):
        App("one", "two")


@pytest.mark.parametrize(
    ("source", "text", "message"),
    [
        ("broken.py", "x = 1\ndef (", r"broken\.py:2: SyntaxError"),
        ("broken", "\nimport missing_library", r"broken\.py:2: ModuleNotFoundError.*missing_lib"),
        ("broken.py", "import json\njson.loads('')", r"broken\.py:2: JSONDecodeError"),
        ("broken.py", "raise SystemExit('two\\nlines')", r"broken\.py:1: SystemExit: two lines"),
        (
            "broken.py",
            SHOP_SOURCE.replace("timeout=5", "timeout=-5"),
            r"broken\.py:4: ValueError: timeout",
        ),
        ("broken.py", SHOP_SOURCE.replace("cents: int", "cents: Cents"), r"broken\.py:4.*'Cents'"),
        ("absent.py", "", r"no file absent\.py"),
        ("absent.inner", "", r"no module 'absent\.inner'"),
        ("", "", "neither a module's name nor a path"),
    ],
    ids=range(9),
)
def test_load_errors_are_one_line(tmp_path, source, text, message):
    write_file(tmp_path / "broken.py", text)
    with pytest.raises(AppError, match=message) as raised:
        App(source)
    assert "\n" not in str(raised.value)


async def test_mock_keeps_the_original_hints_and_options():
    @activity.define(timeout=5, process=True)
    async def charge(cents: int) -> str: ...

    app = App(charge, mocks={charge: lambda cents: "fake", "remote": lambda: "remote result"})
    mock = app.activities["charge", ""]
    assert (mock.spec, mock.signature, mock.process) == (charge.spec, charge.signature, False)
    assert (await mock(1), await app.activities["remote", ""]()) == ("fake", "remote result")


def test_importing_the_package_loads_nothing_else_and_every_export_exists():
    code = (
        "import sys, perdure\n"
        "print([name for name in sys.modules if name.startswith(('perdure.', 'asyncio'))])\n"
        "from perdure import *"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
