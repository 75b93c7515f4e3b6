"""Models and optimizers whose replicas drift apart, on two ranks with two devices each."""

import jax
import optax
from flax import nnx

import distcore as dc
from distcore.replicas import DriftError, check_replicas


def check_a_trained_model_is_whole_until_one_device_changes_it(case):
    rt = case.rt
    for plan in (None, dc.Plan(mesh={"data": -1, "model": 2}, rules={"kernel": [None, "model"]})):
        model = nnx.Linear(3, 6, rngs=nnx.Rngs(rt.rank))
        optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
        model, optimizer = rt.distribute(model, plan, optimizer=optimizer)
        gradient = rt.value_and_grad(lambda model, rows: rt.mean(model(rows).sum(1) ** 2))
        optimizer.update(model, gradient(model, rt.shard_batch(case.random((8, 3))))[1])
        state = {"model": model, "optimizer": optimizer}
        check_replicas(rt, state)
        kernel = model.kernel[...]
        shards = [
            rt.to_numpy(x) + (d.id == 3)
            for d, x in zip(rt.local_devices, rt.local_shards(kernel), strict=True)
        ]
        model.kernel.set_value(
            rt.from_local_shards(list(map(rt.tensor, shards)), rt.spec_of(kernel), check_replicas=False)
        )
        with case.raises(DriftError, "for 1 of.*'model.kernel': device 3 of rank 1 differs from device"):
            check_replicas(rt, state)


def check_traced_tensors_are_refused(case):
    with case.raises(dc.ArgumentError, "Traced"):
        jax.jit(lambda x: check_replicas(case.rt, x))(1.0)
