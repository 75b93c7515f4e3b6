import pytest

from distcore.comm.shm.cores import cpu_quota, short_of_cores


@pytest.mark.parametrize(
    ("masks", "quota", "short"),
    [
        ([0b01, 0b10], None, False),
        ([0b11, 0b11], 2.0, False),
        ([0b01, 0b01], None, True),
        ([0b11, 0b11, 0b11], None, True),
        ([0xFF, 0xFF], 1.5, True),
    ],
)
def test_cores_are_short_when_ranks_outnumber_them(masks, quota, short):
    assert short_of_cores([{"mask": hex(mask), "quota": quota} for mask in masks]) is short


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/cpu.max": "100000 100000", "a/b/cpu.max": "400000 100000"}, 1.0),
        (
            "3:cpu,cpuacct:/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            0.5,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, None),
        ("2:memory:/", {}, None),
    ],
)
def test_the_tightest_control_group_sets_the_quota(tmp_path, membership, files, quota):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path / "membership", tmp_path) == quota
