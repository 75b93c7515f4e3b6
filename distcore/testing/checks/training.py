"""Data-parallel training of a linear model, against gradients worked out by hand."""

from typing import Any

import numpy as np

from distcore.errors import ArgumentError, UnsupportedError
from distcore.testing import Case


def check_ranks_start_from_the_weights_of_rank_0(case: Case) -> None:
    weights = case.per_rank((3, 2))
    case.equal(case.rt.distribute({"w": case.mine(weights)}), {"w": weights[0]})


def check_mean_is_over_the_global_batch(case: Case) -> None:
    rt = case.rt
    values = case.random((3 * len(rt.devices), 2))
    weights = np.abs(case.random(values.shape))
    weights[:3] = 0
    weights[-1] = 1
    expected = np.average(values, weights=weights)
    rows, by_token, by_row, nothing = rt.shard_batch((values, weights, weights[:, 0], 0 * weights))
    for mean in case.modes(rt.mean):
        case.close(mean(rows), values.mean(), atol=1e-6)
        case.close(mean(rows, by_token), expected, atol=1e-6)
        case.close(mean(rows, by_row), np.average(values.mean(1), weights=weights[:, 0]), atol=1e-6)
        case.equal(mean(rows, nothing), np.float32(0))
    with case.raises(ArgumentError, "one weight per value"):
        rt.mean(by_row, by_token)


def check_rows_that_do_not_divide(case: Case) -> None:
    rt = case.rt
    values = np.arange(13, dtype=np.float32)
    padded, mask = rt.shard_batch({"x": values}, remainder="pad")
    case.close(rt.mean(padded["x"], mask), values.mean())
    if rt.world_size > 1:
        case.expect(float(rt.to_numpy(rt.mean(rt.shard_batch(values, remainder="drop")))) < values.mean())
        with case.raises(ArgumentError, "13 rows do not divide.*pad.*drop"):
            rt.shard_batch(values)
    with case.raises(ArgumentError, r"batch\['x'\] has 13, batch\['y'\] has 12"):
        rt.shard_batch({"x": values, "y": values[1:]}, remainder="pad")


def check_lists_are_not_mistaken_for_tensors(case: Case) -> None:
    rt, rows = case.rt, 2 * len(case.rt.devices)
    x = case.random((rows, 3))
    for labels in (list(range(rows)), x.tolist(), tuple(x[:, 0])):
        with case.raises(ArgumentError, r"batch\[1\]\['y'\] lists numbers"):
            rt.shard_batch((x, {"y": labels}))
    case.equal(rt.shard_batch([x, np.float32(3)])[1], np.float32(3))
    with case.raises(ArgumentError, "list of tensors"):
        rt.mean([rt.tensor(x), rt.tensor(x)])


def check_gradients_equal_those_of_one_device(case: Case) -> None:
    rt = case.rt
    if not rt.backend.differentiates:
        with case.raises(UnsupportedError, "autodiff"):
            rt.value_and_grad(sum)
        return

    def loss(model: Any, batch: Any) -> Any:
        x, y, mask = batch
        return rt.mean((x @ model["w"] + model["b"] - y) ** 2, mask)

    w, b, x, y = (case.random(shape) / 8 for shape in ((3, 2), (2,), (13, 3), (13, 2)))
    error = x @ w + b - y
    slope = 2 * error / error.size
    by_hand = np.mean(error**2), {"w": x.T @ slope, "b": slope.sum(0)}
    rows, mask = rt.shard_batch((x, y), remainder="pad")
    for algorithm, compression in (("auto", None), ("native", None), ("auto", "fp16")):
        weights, atol = {"w": rt.tensor(w), "b": rt.tensor(b)}, 2e-3 if compression else 1e-6
        model = rt.distribute(weights, algorithm=algorithm, compression=compression)
        for step in case.modes(rt.value_and_grad(loss)):
            case.close(step(model, (*rows, mask)), by_hand, f"{algorithm}, {compression}", atol=atol)
