"""Compiled code on JAX, through distcore."""

import steps_jax_models as models

import distcore as dc


def _plan(layout, is_llama):
    if layout != "tensor-parallel":
        # The peer keeps the weights that it has gathered.
        return dc.Plan(fsdp="data", reshard_after_forward=not is_llama) if layout == "fsdp" else None
    rules = {f"*.{name}": {"out": "model"} for name in models.BY_OUTPUT if is_llama or name != "gate"}
    rules |= {f"*.{name}": {"in": "model"} for name in models.BY_INPUT}
    return dc.Plan(mesh={"model": -1}, rules=rules)


def train(rt, layout, blocks=None):
    losses, params, batch = models.build(layout, rt.world_size, blocks)
    params = rt.distribute(params, _plan(layout, bool(blocks)))
    value_and_grad = rt.value_and_grad(lambda params, x, y: rt.mean(losses(params, x, y)))
    return models.training(value_and_grad, params, rt.shard_batch(batch))


def all_reduce(rt, count, donate):
    spec = dc.ShardingSpec(rt.mesh(data=-1), ["data"])
    tensor = rt.from_local_shards([models.own_part(count, rt.rank)], spec)
    return models.reducing(rt.manual(lambda x: rt.all_reduce(x, axis="data"), spec, spec), tensor, donate)
