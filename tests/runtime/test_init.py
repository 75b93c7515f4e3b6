import sys

import numpy as np
import pytest
from launching import distcore_run, output_of, run

import distcore as dc


def test_a_program_without_a_launcher_is_a_one_process_job():
    with dc.init("numpy", devices_per_process=3) as rt:
        assert (rt.rank, rt.world_size, rt.cluster) == (0, 1, dc.Cluster())
        assert [device.id for device in rt.devices] == [0, 1, 2]
        assert rt.local_devices == rt.devices
        assert rt.mesh(data=-1) == dc.Mesh({"data": 3})
    with pytest.raises(dc.DistcoreError, match="closed"):
        rt.all_reduce(np.ones(1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "numpi"}, "Did you mean 'numpy'"),
        ({"devices_per_process": 0}, "devices_per_process is 0"),
        ({"devices_per_process": 10**9}, "Give 1 to 1024"),
        ({"timeout": 0}, "timeout is 0"),
        ({"timeout": float("nan")}, "timeout is nan"),
        ({"cluster": "job.toml"}, "dc.Cluster"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(dc.DistcoreError, match=message):
        dc.init(**{"backend": "numpy"} | options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "runs in one process"),
        ("devices_per_process=1 + dc.Cluster.detect().rank", "1 on rank 0 and 2 on rank 1"),
    ],
)
def test_a_job_that_cannot_start_says_why(tmp_path, arguments, message):
    script = tmp_path / "job.py"
    script.write_text(f"import distcore as dc; dc.init({arguments})")
    done = run(*distcore_run("-n", "2", "--backend", "numpy", script), timeout=60)
    assert done.code == 1
    assert message in done.stderr


def test_importing_distcore_loads_no_framework_plugin_or_command():
    code = "import sys; from distcore import *; print(*sys.modules)"
    modules = output_of(sys.executable, "-c", code).split()
    heavy = ("torch", "jax", "tensorflow", "distcore_", "distcore.cli", "distcore.launch", "ml_dtypes")
    assert [name for name in modules if name.startswith(heavy)] == []


def test_public_names_load_on_first_use():
    code = "import sys, distcore as dc; print('numpy' in sys.modules, 'init' in dir(dc), hasattr(dc, 'nit'))"
    assert output_of(sys.executable, "-c", code).split() == ["False", "True", "False"]
