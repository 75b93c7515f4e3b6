import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import distcore as dc
from distcore.cli import main
from distcore.plans import Plan

PLAN = 'fsdp = "data"\n[mesh]\ndata = -1\nmodel = 2\n[rules]\nembed = { in = "model" }\n'
FACTORY = """
import numpy as np
print("loading")
def build():
    return {"embed": {"embedding": np.zeros((1023, 64), "f4")}, "norm": {"scale": np.zeros(64, "f4")}}
def broken():
    return 1 / 0
if __name__ == "__main__":
    raise SystemExit("trained")
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("plan.toml").write_text(PLAN)
    Path("tiny_net.py").write_text(FACTORY)
    save_file({"embed.weight": np.zeros((1023, 64), "f4"), "\x1b[2J\n.bias": np.zeros(64, "f4")}, "m.st")

    def run(line):
        code = main(["plan", *line.split()])
        return code, *(re.sub(" +", " ", text) for text in capsys.readouterr())

    yield run
    sys.modules.pop("tiny_net", None)


@pytest.mark.parametrize(
    "model", ["m.st", "tiny_net.py:build --backend numpy", "tiny_net:build --backend numpy"]
)
def test_the_report(run, model):
    code, out, _ = run(f"plan.toml --devices 4 --model {model}")
    assert code == 0
    assert out.startswith("mesh data = 2, model = 2 (4 devices)\n")
    assert "float32 [1023, 64] [model, data] [512, 32] [1, 0]\n" in out
    assert "Activations are not counted" in out
    # 512 * 32 * 4 bytes and 64 * 4; gathered over data, 512 * 64 * 4 and as much again for the gradient.
    for row in ("parameters 64.25", "gradients 64.25", "state 128.5", "layer 256", "total 513"):
        assert f"{row} KiB" in out


def test_names_cannot_control_the_terminal(run):
    assert "\n\\x1b[2J\\n.bias float32" in run("plan.toml --model m.st -n 4")[1]
    Path("i.json").write_text('{"weight_map": {"a": "\\u001b[2J"}}')
    assert "\\x1b[2J', which is not" in run("plan.toml --model i.json -n 4")[2]


def test_a_budget_sets_the_exit_code(run):
    code, out, _ = run("plan.toml --model m.st -n 4 --memory 400KiB")
    assert (code, out.splitlines()[-1]) == (1, "That is 113 KiB over 400 KiB.")
    assert run("plan.toml --model m.st -n 4 --memory 400KiB --optimizer sgd")[0] == 0


def test_without_a_model_it_shows_the_mesh(run):
    assert run("plan.toml --devices 4096")[1].startswith("mesh data = 2048, model = 2 (4096 devices)\n")
    assert run("plan.toml")[1].startswith("mesh data = -1, model = 2\n")


def test_a_suggestion_is_written_once_and_fits(run):
    options = "--model tiny_net.py:build --backend numpy -n 8 --memory 400KiB"
    assert run(f"new.toml {options} --suggest")[0] == 0
    assert Plan.from_file("new.toml") == Plan.from_file("plan.toml")
    assert run(f"new.toml {options}")[0] == 0
    assert run(f"- {options} --suggest")[1] == Path("new.toml").read_text()
    assert "never overwrites" in run(f"plan.toml {options} --suggest")[2]
    assert Path("plan.toml").read_text() == PLAN


def test_if_nothing_fits_it_says_how_many_devices_would(run):
    code, _, err = run("new.toml --model m.st -n 1 --memory 300KiB --suggest")
    assert code == 2
    assert "4 devices would do" in err
    assert not Path("new.toml").exists()
    assert run("new.toml --model m.st -n 4 --memory 300KiB --suggest")[0] == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("none.toml -n 2", "none.toml: There is no such plan file"),
        ("plan.toml -n 3", "plan.toml: .*multiple of 2"),
        ("plan.toml -n 0", "--devices runs from 1"),
        ("plan.toml --model m.st", "Give --devices"),
        ("plan.toml -n 2 --memory 1GB", "needs a model"),
        ("plan.toml --model m.st -n 2 --memory much", "not a size"),
        ("new.toml --model m.st -n 2 --suggest", "needs a model, --devices and --memory"),
        ("no/new.toml --model m.st -n 2 --suggest --memory 1GB", "cannot be written"),
        ("new.toml --model m.st -n 16384 --suggest --memory 1", "More devices do not help"),
        ("plan.toml --model plan.toml -n 2", "not a file of safetensors"),
        ("plan.toml --model owner/name -n 2", "is no model"),
        ("plan.toml --model tiny_net.py -n 2", "file.py:function"),
        ("plan.toml --model none.py:build -n 2", "no file none.py"),
        ("plan.toml --model no_such_net:build -n 2", "ModuleNotFoundError"),
        ("plan.toml --model tiny_net.py:biuld -n 2", "Did you mean 'build'"),
        (
            "plan.toml --model tiny_net.py:broken -n 2 --backend numpy",
            r"ZeroDivisionError.*tiny_net.py, line 7",
        ),
        ("plan.toml --model tiny_net.py:build -n 2 --backend numpi", "Did you mean 'numpy'"),
    ],
)
def test_bad_arguments(run, line, message):
    code, out, err = run(line)
    assert (bool(code), out) == (True, "")
    assert re.search(f"distcore: error: .*{message}", err)


def test_a_reader_may_stop_early(run):
    command = [sys.executable, "-m", "distcore", "plan", "plan.toml", "--model", "m.st", "-n", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert child.communicate(timeout=60)[1] == b""


def test_a_checkpoint_is_read_as_a_checkpoint(run, tmp_path):
    with dc.init("numpy") as rt:
        dc.checkpoint.save(rt, tmp_path / "saved", {"net": {"w": np.ones((6, 4), "float32")}, "step": 3})
    (tmp_path / "rows.toml").write_text('[mesh]\nmodel = 2\n[rules]\nw = ["model", "-"]\n')
    code, out, _ = run("rows.toml --model saved --select net")
    assert (code, "24 elements in 1 tensors" in out) == (0, True)
    assert "Its parts are ['net']" in run("rows.toml --model saved --select model")[2]
    (part,) = (tmp_path / "saved").glob("*.safetensors")
    assert "one rank's part" in run(f"rows.toml --model {part}")[2]
