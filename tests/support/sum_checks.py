"""Sums over ranks in a program with whole batches: those of its own numbers work, and the others raise."""

import numpy as np

import distcore as dc


def batch(case):
    case.rt.distribute({"w": case.rt.tensor(np.ones(2, np.float32))})  # In place of an earlier plan
    rows = np.arange(12 * len(case.rt.devices), dtype=np.float32) / 7
    return case.rt.shard_batch(rows)


def refused(case, value):
    with case.raises(dc.ArgumentError, r"whole batch already.*rt\.all_gather"):
        case.rt.all_reduce(value)


def check_what_numpy_derives_from_a_batch_is_not_summed(case):
    rt = case.rt
    for read in (np.asarray, rt.gather) if rt.backend.name != "jax" else (rt.gather,):
        values = read(batch(case))
        confusion = np.zeros((30, 30), np.int64)
        np.add.at(confusion, (values.astype(int), values.astype(int) // 2), 1)
        for value in (int((values > 0.5).sum()) * 3, float(np.exp(values.std())), confusion):
            refused(case, value)
        refused(case, np.array([values.mean(), 0.3 + rt.rank**2]))


def check_a_batchs_rows_are_not_gathered_again(case):
    rt = case.rt
    values = rt.gather(batch(case))
    with case.raises(dc.ArgumentError, "whole batch already"):
        rt.all_gather(values > 1)
    case.equal(rt.all_gather(values[rt.rank :: rt.world_size]).size, values.size)


def check_a_count_beside_a_loss_of_a_ranks_own_is_summed(case):
    rt = case.rt
    len(batch(case))
    case.equal(rt.all_reduce({"loss": 0.3 + rt.rank**2, "count": 50})["count"], 50 * rt.world_size)


def check_a_batchs_size_beside_a_loss_of_a_ranks_own_is_not_summed(case):
    refused(case, {"loss": 0.3 + case.rt.rank**2, "count": len(batch(case))})


def hits(case, threshold):
    """Return how many rows of a new batch exceed a number."""
    ops = case.rt.backend.ops
    return int(case.rt.gather(ops.xp.sum(ops.cast(batch(case) > threshold, "int32"))))


def check_a_count_that_was_read_is_not_summed_beside_a_loss_of_a_ranks_own(case):
    counts = [hits(case, threshold) for threshold in (0.2, 0.5, 0.9)]
    for count in (counts[-1], sum(counts)):
        refused(case, {"loss": 0.3 + case.rt.rank**2, "count": count})


def check_a_count_that_was_zero_at_first_is_judged_later(case):
    rt = case.rt
    for step in range(4):
        whole = hits(case, 0.5 if step == 3 else 1e6)
        try:
            total = rt.all_reduce(np.array([5 + rt.rank**2, whole, 17 * step]))
        except dc.ArgumentError:
            total = None
        case.expect((total is None) == (step == 3), f"step {step}: {total}")


def check_a_single_hit_that_numpy_has_counted_is_not_summed(case):
    refused(case, (case.rt.gather(batch(case)) == 0).sum())
    case.expect(case.rt.all_reduce(1) == case.rt.world_size)


def check_a_count_from_the_shape_is_not_summed(case):
    refused(case, batch(case).shape[0] * 5 + 1)


def check_equal_counts_of_a_ranks_own_are_summed(case):
    rt, size = case.rt, case.rt.world_size
    x = batch(case)
    case.expect(rt.all_reduce(0.25) == size / 4)
    refused(case, float(rt.mean(x + 0.01)) ** 2)
    case.expect(rt.all_reduce(500) == 500 * size)
    refused(case, len(x))
    case.equal([rt.all_reduce(1), rt.all_reduce(0), rt.all_reduce(True)], [size, 0, size])
    case.expect(rt.all_gather(500).sum() == 500 * size)


def check_a_sum_that_has_differed_may_coincide_later(case):
    rt = case.rt
    for hits in (5 + rt.rank**2, 7):
        count = len(batch(case))
        for name, value in {"own": hits, "whole": count}.items():
            try:
                total = rt.all_reduce(value)
            except dc.ArgumentError:
                total = None
            case.expect((total is None) == (name == "whole"), f"{name}: {total}")
