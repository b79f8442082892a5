import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest

from perdure.starter.visibility.cluster_status import ClusterStatus
from tests.formats.test_formats import VERSION_DIRECTORIES, decompress_file


@pytest.fixture
def read_layout(invoke, tmp_path):
    """Puts the file that release 0.1.0 recorded where the commands find it."""
    db = decompress_file(VERSION_DIRECTORIES[0] / "sqlite.db.gz", tmp_path / "perdure.db")

    def read_value():
        with closing(sqlite3.connect(db)) as connection:
            return connection.execute("SELECT value FROM fields WHERE key = 'layout'").fetchone()[0]

    return read_value


def test_migrate_changes_no_history_and_can_be_repeated(invoke, read_layout):
    history = invoke("history", "billed", "--json").stdout
    assert "perdure migrate" in invoke("doctor").stdout
    assert invoke("migrate").stdout.startswith("migrated the namespace from format 1 to 3\n")
    assert b'"format":3' in read_layout()
    assert invoke("migrate").stdout == "the namespace is already in format 3\n"
    assert "perdure migrate" not in invoke("doctor").stdout
    assert invoke("history", "billed", "--json").stdout == history != ""


def test_migrate_rejects_a_live_member_of_the_previous_release(invoke, read_layout, monkeypatch):
    member, layout = SimpleNamespace(role="decider", name="old", build_id=""), read_layout()
    monkeypatch.setattr(ClusterStatus, "list_workers", lambda _: [member])
    assert "decider old runs release 0.1.0" in invoke("migrate").error_line
    assert read_layout() == layout


def test_migrate_rejects_an_unused_namespace(invoke, read_layout):
    assert "has never been used" in invoke("migrate", "--namespace", "typo").error_line
