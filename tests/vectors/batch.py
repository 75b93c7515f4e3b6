"""The families on packing, and whole batches, which run on NumPy's simulated devices."""

import numpy as np

import distcore as dc
from distcore.allreduce import CopyToDevice, HierarchicalCopy
from distcore.allreduce.bucketing import PackLayout


def kinds(given):
    dtypes = given.get("dtypes") or ["float32"] * len(given["shapes"])
    return list(zip(map(tuple, given["shapes"]), dtypes, strict=True))


def consecutive_ranges(given):
    indices = given["indices"]
    small = [((1 if i in indices else 2,), "float32") for i in range(max(indices, default=0) + 1)]
    layout = PackLayout.aggregate(small, 4, len(small))
    return {
        "ranges": [[pack.positions[0], pack.positions[-1]] for pack in layout.packs],
        "singles": [i for i in layout.loose if i in indices],
    }


def small_tensor_grouping(given):
    layout = PackLayout.aggregate(kinds(given), given["max_bytes"], given["max_group"])
    return {
        "groups": [pack.positions for pack in layout.packs] + [[i] for i in layout.loose],
        "packed_shapes": [shape for shape, _ in layout.travelling],
    }


def pack_split_sizes(given):
    return [
        int(np.prod(shape)) for shape, _ in PackLayout.split(kinds(given), given["num_splits"]).travelling
    ]


def make(rt, given):
    chosen, options = (
        given["algorithm"],
        {k: given[k] for k in ("num_splits", "compact", "defer") if k in given},
    )
    if chosen["kind"] == "spec":
        return dc.BatchAllReduce.from_params(
            rt,
            all_reduce_spec=chosen["spec"],
            gpu_indices=chosen["gpu_indices"],
            agg_small_grads_max_bytes=chosen.get("max_bytes"),
            **options,
        )
    algorithm = CopyToDevice() if chosen["kind"] == "copy" else HierarchicalCopy(chosen["topology"])
    return dc.BatchAllReduce(rt, algorithm, op="mean" if chosen.get("use_mean") else "sum", **options)


def batch_all_reduce(given):
    with dc.init("numpy", devices_per_process=len(given["steps"][0])) as rt:
        reduce, results = make(rt, given), []
        for step in given["steps"]:
            rows = reduce([[np.array(tensor, np.float32) for tensor in row] for row in step])
            first, *others = ([tensor.tolist() for tensor in row] for row in rows)
            assert others == [first] * len(others)
            results.append(first)
        return results


def sums(given):
    steps = [[np.sum(column, 0, np.float32) for column in zip(*step, strict=True)] for step in given["steps"]]
    steps = [[0 * tensor for tensor in steps[0]], *steps[:-1]] if given.get("defer") else steps
    return [[tensor.tolist() for tensor in step] for step in steps]


def capped_groups(given):
    count, cap = len(given["shapes"]), given["max_group"]
    groups = [list(range(count)[start : start + cap]) for start in range(0, count, cap)]
    return {"groups": groups, "packed_shapes": [[len(group)] for group in groups]}


def extended(given):
    """Several size ranges and a collective of one device work, though upstream refuses them."""
    spec = given["algorithm"].get("spec", "")
    return sums(given) if ":" in spec or (spec == "collective" and len(given["steps"][0]) == 1) else None


RUNNERS = {
    "consecutive_ranges": consecutive_ranges,
    "small_tensor_grouping": small_tensor_grouping,
    "pack_split_sizes": pack_split_sizes,
    "batch_all_reduce": batch_all_reduce,
}
CORRECTIONS = {"small_tensor_grouping": capped_groups, "batch_all_reduce": sums}
EXTENSIONS = {"batch_all_reduce": extended}
