"""A manager never removes, replaces or ignores what may be somebody's saved work."""

import errno
import json
import os
import shutil

import numpy as np
import pytest
from store_ranks import data_files, save, seal

import distcore as dc
from distcore.checkpoint import Manager
from distcore.checkpoint.store import DTYPES, writing
from distcore.cli import main
from distcore.errors import CheckpointError

pytestmark = [pytest.mark.timeout(120), pytest.mark.filterwarnings("error")]


@pytest.fixture
def rt():
    with dc.init("numpy") as rt:
        yield rt


def state_at(value, **others):
    return {"w": np.full(3, float(value))} | {key: np.full(2, each) for key, each in others.items()}


def save_steps(rt, directory, steps, **options):
    with Manager(rt, directory, **options) as manager:
        for step in steps:
            manager.save(step, state_at(step))
    return manager


def contents(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def test_checkpoints_without_manifests_stop_the_run_and_stay(rt, tmp_path):
    save_steps(rt, tmp_path, [10, 20])
    for manifest in tmp_path.glob("*/manifest.json"):
        manifest.unlink()
    before = contents(tmp_path)
    with Manager(rt, tmp_path, every=10, keep=1) as manager:
        with pytest.raises(CheckpointError, match=r"step-00000020/manifest.json is missing") as caught:
            manager.restore(state_at(0))
        assert "remove" not in str(caught.value)
        with pytest.raises(CheckpointError, match="at step 1, but"):
            manager.maybe_save(1, state_at(1))
        with pytest.raises(CheckpointError, match="neither saved nor restored"):
            manager.save(20, state_at(1))
        assert before.items() <= contents(tmp_path).items()
        for step in (30, 40):
            manager.save(step, state_at(step))
    assert before.items() <= contents(tmp_path).items()


def test_a_step_whose_copy_ends_after_the_restore_is_not_replaced(rt, tmp_path):
    manifest = save_steps(rt, tmp_path / "run", [10, 20]).path(20) / "manifest.json"
    manifest.rename(tmp_path / "late")
    with Manager(rt, tmp_path / "run") as manager:
        with pytest.warns(RuntimeWarning, match="step 20"):
            assert manager.restore(state_at(0))[0] == 10
        (tmp_path / "late").rename(manifest)
        with pytest.raises(CheckpointError, match="neither saved nor restored"):
            manager.save(20, state_at(1))
    np.testing.assert_equal(dc.checkpoint.read(tmp_path / "run"), state_at(20))


@pytest.mark.parametrize("save", [dc.checkpoint.save, dc.checkpoint.save_async])
def test_a_save_refuses_a_checkpoint_that_is_still_being_copied(rt, tmp_path, save):
    dc.checkpoint.save(rt, copy := tmp_path / "copy", state_at(1))
    (copy / "manifest.json").rename(tmp_path / "late")
    before = contents(copy)
    with pytest.raises(CheckpointError, match="as during a copy"):
        save(rt, copy, state_at(2))
    assert contents(copy) == before
    (tmp_path / "late").rename(copy / "manifest.json")
    np.testing.assert_equal(dc.checkpoint.read(copy), state_at(1))


@pytest.mark.parametrize(
    "name",
    [
        "model.pt",
        "last.ckpt",
        "checkpoint-500/config.json",
        "step_100/x",
        "step-00000005/model.pth",
        "best/model.safetensors",
        "300/_CHECKPOINT_METADATA",
        "checkpoints/300/_CHECKPOINT_METADATA",
        "params.npz",
        "dcp/__0_0.distcp",
        "inner/step-00000100/manifest.json",
        "step-00000005/.ckpt_dev-0-of-1.0123456789abcdef.0.safetensors.Xy12ab",
        "step-00000005/ckpt_dev-0-of-1.0123456789abcdef.0.safetensors_.gstmp",
    ],
)
def test_a_run_does_not_start_from_nothing_beside_saved_work(rt, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).touch()
    with pytest.raises(CheckpointError, match=f"{name.partition('/')[0]}.* looks like saved work"):
        Manager(rt, tmp_path).restore(state_at(0))


def test_logs_data_and_a_first_save_that_was_killed_are_not_saved_work(rt, tmp_path):
    killed = [f"step-00000001/ckpt_dev-0-of-1.0123456789abcdef.{end}" for end in ("writing", "0.safetensors")]
    for name in ["config.json", "logs/events.out", "data/train.pt", "samples/step_100.png", *killed]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert Manager(rt, tmp_path).restore(state_at(0))[0] == 0


def test_a_manager_of_one_checkpoint(rt, tmp_path):
    path = save_steps(rt, tmp_path / "run", [5]).path(5)
    with Manager(rt, path) as manager:
        np.testing.assert_equal(manager.restore(state_at(0)), (5, state_at(5)))
        with pytest.raises(CheckpointError, match="is the checkpoint of step 5, not a run"):
            manager.save(6, state_at(6))
    dc.checkpoint.save(rt, tmp_path / "plain", state_at(1))
    with pytest.raises(CheckpointError, match="looks like saved work"):
        Manager(rt, tmp_path / "plain").restore(state_at(0))


def test_of_steps_and_a_plain_save_in_one_directory_the_last_saved_is_read(rt, tmp_path):
    def read_a_copy(name):
        shutil.copytree(tmp_path / "run", tmp_path / name, copy_function=shutil.copyfile)
        for file in (tmp_path / name).rglob("*"):
            os.utime(file, (0, 0))
        return dc.checkpoint.read(tmp_path / name)["w"][0]

    save_steps(rt, tmp_path / "run", [5])
    dc.checkpoint.save(rt, tmp_path / "run", state_at(7))
    assert read_a_copy("first") == 7
    save_steps(rt, tmp_path / "run", [9], keep=1)
    assert read_a_copy("second") == 9
    assert dc.checkpoint.read(tmp_path / "run" / "manifest.json")["w"][0] == 7


def test_a_linked_step_is_restored_but_never_changed(rt, tmp_path):
    original = save_steps(rt, tmp_path / "first", [100]).path(100)
    (original / "ckpt_dev-0-of-1.0123456789abcdef.writing").touch()
    before = contents(original)
    (tmp_path / "second").mkdir()
    (tmp_path / "second" / original.name).symlink_to(original)
    with Manager(rt, tmp_path / "second", keep=1) as manager:
        assert manager.restore(state_at(0))[0] == 100
        with pytest.raises(CheckpointError, match="is a symbolic link"):
            manager.save(100, state_at(1))
        for step in (101, 102):
            manager.save(step, state_at(step))
    assert (contents(original), manager.steps()) == (before, [100, 102])


def test_keep_leaves_a_step_that_a_link_points_to(rt, tmp_path):
    with Manager(rt, tmp_path, keep=1) as manager:
        manager.save(1, state_at(1))
        (tmp_path / "best").symlink_to("step-00000001")
        for step in (2, 3):
            manager.save(step, state_at(step))
    assert manager.steps() == [1, 3]


@pytest.mark.parametrize("finished", [False, True])
def test_keep_leaves_the_steps_of_another_run(rt, tmp_path, finished):
    with Manager(rt, tmp_path) as manager:
        (manager.finish if finished else manager.save)(2, state_at(2) if finished else state_at(2, other=1))
    assert save_steps(rt, tmp_path, [500, 1000], keep=1).steps() == [2, 1000]
    with Manager(rt, tmp_path, keep=1) as manager:
        manager.restore(state_at(0))
        manager.save(1001, state_at(1001))
    assert manager.steps() == [1001]


def test_verifying_a_run_reports_a_last_step_without_its_manifest(rt, tmp_path, capsys):
    (save_steps(rt, tmp_path, [1, 2]).path(2) / "manifest.json").unlink()
    assert main(["checkpoint", "verify", "--all", "-q", str(tmp_path)]) == 1
    assert "step-00000002: FAILED" in capsys.readouterr().out


def test_a_link_to_nowhere_is_saved_work(rt, tmp_path):
    (tmp_path / "step-00000100").symlink_to("/not/mounted")
    with pytest.raises(CheckpointError, match="looks like saved work"):
        Manager(rt, tmp_path).restore(state_at(0))


def test_a_second_manager_is_refused_but_may_read(rt, tmp_path):
    with Manager(rt, tmp_path, every=2, keep=1) as first, Manager(rt, tmp_path, every=2) as second:
        first.restore(state_at(0)), second.restore(state_at(0))
        first.maybe_save(2, state_at(2))
        with pytest.raises(CheckpointError, match="Another manager or save of this program"):
            second.maybe_save(1, state_at(-1))
        first.finish(3, state_at(3))
        with pytest.raises(CheckpointError, match=r"Another job has saved .*step-00000003 since"):
            second.save(4, state_at(-1))
        assert second.restore(state_at(0))[0] == 3
        second.save(4, state_at(4))


def test_a_rerun_does_not_replace_the_step_of_an_earlier_run(rt, tmp_path):
    save_steps(rt, tmp_path, [8])
    with pytest.raises(CheckpointError, match="neither saved nor restored"):
        Manager(rt, tmp_path).finish(8, state_at(-1))
    assert dc.checkpoint.read(tmp_path)["w"][0] == 8


def test_a_manager_lets_go_however_it_ends(tmp_path):
    with dc.init("numpy") as rt:
        Manager(rt, tmp_path).save(1, state_at(1))
        with pytest.raises(ZeroDivisionError), Manager(rt, tmp_path) as failed:
            failed.save(2, state_at(2)), 1 / 0
        unclosed = Manager(rt, tmp_path)
        unclosed.save(3, state_at(3))
    assert sorted(os.listdir(tmp_path)) == [unclosed.path(step).name for step in (1, 2, 3)]


def test_a_lost_lease_is_taken_again_unless_another_job_has_saved(rt, tmp_path):
    def lose():
        for file in tmp_path.glob(".distcore-writer.*"):
            file.unlink()

    with Manager(rt, tmp_path, keep=1) as manager:
        manager.save(1, state_at(1))
        lose()
        manager.save(2, state_at(2))
        lose()
        save_steps(rt, tmp_path, [3])
        with pytest.raises(CheckpointError, match="Another job has saved"):
            manager.save(4, state_at(4))
    assert manager.steps() == [2, 3]


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("mask", [0.0, -np.inf])
def test_the_last_finite_checkpoint_is_not_pruned(rt, tmp_path, mask, recorded):
    with Manager(rt, tmp_path) as manager:
        for step, value in enumerate([1, 2, np.nan], 1):
            manager.save(step, state_at(value, mask=mask, b=0.0))
    for file in () if recorded else tmp_path.glob("*/manifest.json"):
        document = json.loads(file.read_text())
        file.write_text(seal({k: v for k, v in document.items() if k not in ("nonfinite", "saved_at")}))
    with Manager(rt, tmp_path, keep=1) as manager:
        with pytest.warns(RuntimeWarning, match=r"step 4 holds NaN .* in \['w'\], so that of step 2 stays"):
            manager.save(4, state_at(np.nan, mask=mask, b=0.0))
        manager.save(5, state_at(np.inf, mask=mask, b=np.nan))
        assert manager.steps() == [2, 5]
        manager.save(6, state_at(6, mask=mask, b=0.0))
        assert manager.steps() == [6]


def test_a_nan_on_any_rank_is_recorded(tmp_path):
    arrays = {"good": np.ones(6), "bad": np.array([0, 0, 0, 0, 0, np.nan]), "count": np.arange(6)}
    specs = dict.fromkeys(arrays, dc.ShardingSpec(dc.Mesh({"x": 3}), ("x",)))
    save(tmp_path, arrays, 3, specs, per_rank={"own": np.array(np.inf)})
    assert json.loads((tmp_path / "manifest.json").read_text())["nonfinite"] == ["bad", "own"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_every_bit_pattern_is_judged_as_in_float32(dtype):
    size = DTYPES[dtype].itemsize
    values = np.arange(256**size).astype(f"u{size}").view(DTYPES[dtype])
    with np.errstate(invalid="ignore"):
        expected = np.isfinite(values.astype(np.float32))
    assert writing.is_finite(values[expected])
    assert not any(writing.is_finite(np.asarray(value)) for value in values[~expected])


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EPERM, errno.EOPNOTSUPP])
def test_a_mount_without_rename_is_refused_before_anything_is_written(rt, tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    save_steps(rt, tmp_path, [1])
    before, written = contents(tmp_path), []
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "write", lambda file, data: written.append(data))
    with Manager(rt, tmp_path, every=100) as manager:
        assert manager.restore(state_at(0))[0] == 1
        with pytest.raises(CheckpointError, match=r"Could not rename .* give its s3://"):
            manager.maybe_save(2, state_at(2))
    with pytest.raises(CheckpointError, match="Could not rename"):
        dc.checkpoint.save(rt, manager.path(1), state_at(2))
    assert (contents(tmp_path), written, len(data_files(manager.path(1)))) == (before, [], 1)
