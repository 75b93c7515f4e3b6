"""What a training loop needs, under data parallelism alone and beside a model axis."""

from typing import Any

import numpy as np

from distcore.cluster import InfeedContext, current_infeed
from distcore.errors import ArgumentError
from distcore.plans import Plan
from distcore.sharding import ShardingSpec
from distcore.testing import Case
from distcore.testing.fixtures import distributed


def _plans(case: Case) -> list[Plan]:
    """Return the data-parallel plan and, if the devices pair up, both orders of a model axis of two."""
    paired = [Plan(mesh={"data": -1, "model": 2}), Plan(mesh={"model": 2, "data": -1})]
    return [Plan(), *paired * (len(case.rt.devices) % 2 == 0)]


def _seen(case: Case, feed: Any) -> tuple[float, float, int]:
    """Return how many rows a padded feed holds, their mean, and the number of steps."""
    metrics, steps = case.rt.metrics(), 0
    for batch, mask in feed:
        metrics.update({"x": batch["x"]}, mask)
        steps += 1
    return metrics.counts()["x"], metrics.result()["x"], steps


def check_input_follows_the_data_axis(case: Case) -> None:
    rt = case.rt
    for plan in _plans(case):
        distributed(case, plan)
        mesh = plan.mesh_over(rt.devices)
        shards = mesh.axes["data"]
        places = [mesh.coordinates(device.id)["data"] for device in rt.local_devices]
        held = list(map(rt.to_numpy, rt.local_shards(rt.shard_batch(np.arange(shards, dtype=np.int32)))))
        case.expect(set(np.concatenate(held).tolist()) == set(places), f"{plan.mesh}: {held}, not {places}")
        if len(rt.local_devices) == 1:
            case.expect(rt.infeed == InfeedContext(places[0], shards))
            seeds = [rt.all_gather(rt.seed(7, axis)).tolist() for axis in (None, "data", mesh.axis_names)]
            rows = [mesh.coordinates(device.id)["data"] for device in rt.devices]
            for found in seeds[:2]:
                case.expect(len(set(found)) == shards == len(set(zip(found, rows, strict=True))))
            case.expect(len(set(seeds[2])) == mesh.size and rt.seed(7) == rt.seed(7) != rt.seed(8))


def check_evaluation_counts_each_sample_once(case: Case) -> None:
    rt = case.rt
    samples = np.arange(13, dtype=np.float32) ** 2
    source = [{"x": samples[start : start + 8]} for start in (0, 8)]
    for plan in _plans(case):
        distributed(case, plan)
        feed = rt.shard_batches(source, remainder="pad")
        for _ in range(2):
            case.close(_seen(case, feed), (13, samples.mean(), 2), str(plan.mesh))
    if rt.world_size > 1:
        with case.raises(ArgumentError, "differs between rank 0 and rank 1"):
            list(rt.shard_batches([np.full(len(rt.devices), rt.rank)]))


def check_shares_of_the_input_may_be_uneven(case: Case) -> None:
    rt = case.rt
    for plan in _plans(case):
        distributed(case, plan)
        count = 2 * rt.infeed.num_infeed_hosts + 1
        samples = np.arange(count, dtype=np.float32) ** 2

        def read(context: InfeedContext, samples: np.ndarray = samples) -> Any:
            case.expect(current_infeed() == context)
            mine = samples[context.infeed_host_index :: context.num_infeed_hosts]
            return [{"x": mine[start : start + 2]} for start in range(0, len(mine), 2)]

        feed = rt.shard_batches(read, remainder="pad")
        case.close(_seen(case, feed), (count, samples.mean(), 2), str(plan.mesh))
        if len(rt.local_devices) == 1 and rt.infeed.num_infeed_hosts > 1:
            (only,) = rt.shard_batches(read, remainder="drop")
            case.close(rt.mean(only["x"]), samples[:-1].mean())
            with case.raises(ArgumentError, "has 0 rows for this step and rank 0 has 1"):
                list(rt.shard_batches(read))


def check_a_norm_counts_each_element_once(case: Case) -> None:
    rt = case.rt
    values = np.array([3, 4], np.float32)
    for plan in _plans(case):
        mesh = plan.mesh_over(rt.devices)
        whole, split = (rt.shard(values, ShardingSpec(mesh, dims)) for dims in ([], [mesh.axis_names]))
        case.close(rt.global_norm(distributed(case, plan, w=values)), 5.0, f"a model under {plan.mesh}")
        for norm in case.modes(rt.global_norm):
            case.close(norm({"whole": whole, "split": [split, None]}), 50**0.5, str(plan.mesh))
        case.close(rt.clip_by_global_norm([split], 10.0), ([values], 5.0))
        case.close(rt.clip_by_global_norm([split], 1.0), ([values / 5], 5.0))


def check_tokens_weigh_the_same_wherever_they_are(case: Case) -> None:
    """One token with gradient 4 on the first replica, and three with gradient 0 on the last."""
    rt = case.rt
    for plan in _plans(case) * rt.backend.differentiates:
        model = distributed(case, plan, w=np.ones((1, 1), np.float32))
        slopes, tokens = np.zeros((2, len(rt.devices) + 1, 3), np.float32)
        slopes[0, 0], tokens[0, 0], tokens[-1] = 4, 1, 1
        batch, mask = rt.shard_batch((slopes, tokens), remainder="pad")

        def loss(model: Any, batch: Any, real: Any) -> Any:
            return rt.mean(batch[0] * model["w"], batch[1] * rt.backend.ops.reshape(real, (-1, 1)))

        case.close(rt.value_and_grad(loss)(model, batch, mask), (1.0, {"w": np.ones((1, 1))}), str(plan.mesh))


def check_accumulation_equals_one_large_batch(case: Case) -> None:
    rt, count = case.rt, len(case.rt.devices)
    x, w = case.random((3 * count, 2)) / 8, case.random((2, 1)) / 8
    expected = np.mean((x @ w) ** 2), {"w": 2 * x.T @ x @ w / len(x)}

    def step(model: Any, batches: Any) -> Any:
        sizes = [count, 2 * count]
        return rt.accumulate(lambda m, rows: rt.mean((rows @ m["w"]) ** 2), model, batches, sizes)

    for plan in _plans(case)[:2] * rt.backend.differentiates:
        model = distributed(case, plan, w=w)
        for run in case.modes(step):
            batches = [rt.shard_batch(x[:count]), rt.shard_batch(x[count:])]
            case.close(run(model, batches), expected, str(plan.mesh), atol=1e-6)
