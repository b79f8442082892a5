"""A program that cannot restart with its namespace's hash seed gets no wrong answer from a set."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.processes import CHECKOUT


@pytest.mark.parametrize(
    ("function", "second_build_id"), [("embedded", "1"), ("embedded", "2"), ("run_node", "2")]
)
def test_another_hash_seed_gives_the_right_answer_or_a_stuck_run(
    function, second_build_id, tmp_path, service_env
):
    settings = service_env if function == "run_node" else {"PERDURE_DB": str(tmp_path / "db")}

    def run_program(phase, seed, build_id):
        command = [sys.executable, "-m", "tests.integration.deploys.set_order_app", function, phase]
        env = os.environ | settings | {"PYTHONHASHSEED": seed, "PERDURE_BUILD_ID": build_id}
        return json.loads(subprocess.check_output(command, cwd=CHECKOUT, env=env, timeout=60))

    first, second = run_program("start", "1", "1"), run_program("restart", "3", second_build_id)
    assert first["first_user"] != second["first_user"]
    assert (len(set(first["seats"])), second["seats"]) == (4, [])
    assert second["concurrent"] == [first["first_user"]]
    assert "the code no longer matches event 5 (TimerStarted)" in second["sequential"]
