import asyncio
from pathlib import Path

import pytest

import perdure
from tests.integration.cli import app


@pytest.fixture
def source(invoke):
    async def create_file():
        async with perdure.embedded(app):
            pass

    asyncio.run(create_file())
    return "perdure.db"


def test_copy_reports_its_progress_and_its_result(invoke, source):
    result = invoke("copy", source, "copy.db")
    assert result.stdout.startswith("copied and verified namespace 'default'")
    assert "copying: " in result.stderr
    assert "verifying: " in result.stderr
    assert invoke("copy", source, "copy.db", "--json").json["written_key_count"] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.db", "copy.db"], "there is no database at"),
        (["perdure.db", "./perdure.db"], "are the same store"),
        (["perdure.db", "copy.db", "--namespace", "typo"], "SOURCE has no namespace 'typo'"),
        (["perdure.db", "mysql://me:s3cret@127.0.0.1"], "DESTINATION must start with one of"),
        (["perdure.db", "postgresql:/me:s3cret@127.0.0.1"], "DESTINATION is malformed"),
        (["redis://127.0.0.1:s3cret", "copy.db"], "SOURCE is malformed"),
    ],
)
def test_copy_rejects_bad_input_and_creates_no_file(invoke, source, arguments, message):
    paths = set(Path().iterdir())
    line = invoke("copy", *arguments).error_line
    assert message in line
    assert "s3cret" not in line
    assert set(Path().iterdir()) == paths
