import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("seed", "count"), [(0, 16), pytest.param(1, 200, marks=pytest.mark.full)])
def test_a_killed_save_never_loses_the_last_checkpoint(tmp_path, seed, count):
    command = [sys.executable, Path(__file__).with_name("kills.py"), tmp_path, str(seed), str(count)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=800)
    assert result.returncode == 0, result.stderr[-4000:]
    print(result.stdout)
    tally = json.loads(result.stdout)
    assert 0 < tally["all"] < tally["killed"] == count
    assert tally["saves"] > 0
