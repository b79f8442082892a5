import subprocess
import sys

import pytest

import perdure


def test_importing_the_client_loads_neither_schedules_nor_graphs():
    code = "import sys; from perdure import Client, SyncClient; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "perdure.starter.client" in modules
    lazy_parts = ("schedules", "cronsim", ".graphs", "graph_state")
    assert [name for name in modules if any(part in name for part in lazy_parts)] == []


def test_the_package_exports_the_names_in_its_stub_and_no_other():
    assert {"Client", "Failure", "connect", "workflow"} < set(dir(perdure))
    assert all(hasattr(perdure, name) for name in perdure.__all__)
    with pytest.raises(AttributeError, match="has no attribute 'Session'"):
        perdure.Session  # noqa: B018
