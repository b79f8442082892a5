import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("is_intercepted", [False, True])
def test_the_interceptor_closes_every_connection(tmp_path, is_intercepted):
    script = tmp_path / "django_app.py"  # Django's settings are global, so it gets a process.
    script.write_text(Path(__file__).with_name(script.name).read_text())
    output = subprocess.check_output([sys.executable, script, str(is_intercepted)], cwd=tmp_path)
    in_subprocess, in_worker = map(int, output.split())
    assert (in_subprocess == 0, in_worker == 0) == (is_intercepted, is_intercepted)
