"""Whether the ranks compute where the tests mean them to, and can reach each other."""

import numpy as np


def _sum_on(case, wanted):
    rt = case.rt
    kinds = [device.type.lower() for device in rt.local_devices]
    case.expect(kinds == [wanted], f"The devices are {kinds}. Is this the framework's CUDA build?")
    case.equal(rt.all_reduce(rt.tensor(np.ones(3, np.float32))), np.full(3, rt.world_size, np.float32))


def check_ranks_are_on_gpus(case):
    _sum_on(case, "gpu")


def check_ranks_are_on_cpus(case):
    _sum_on(case, "cpu")
