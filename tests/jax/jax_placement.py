"""Placement on four CPU devices, in a process of its own since JAX fixes its devices once."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from placement_checks import CLUSTER, DEVICES, INPUTS, check_placers

import distcore as dc
from distcore.cluster import JobSpec


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.norm, self.last = (
            nnx.Linear(4, 8, rngs=rngs),
            nnx.BatchNorm(8, rngs=rngs),
            nnx.Linear(8, 1, rngs=rngs),
        )

    def __call__(self, x):
        return self.last(self.norm(jnp.tanh(self.first(x))))


def index_of(array):
    (device,) = array.devices()
    return jax.devices().index(device)


def trained(model):
    adams = {str(device): optax.adam(0.01) for device in jax.local_devices()}
    by_device = optax.partition(adams, lambda tree: jax.tree.map(lambda array: str(array.device), tree))
    optimizer = nnx.Optimizer(model, by_device, wrt=nnx.Param)
    for _ in range(3):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean((model(INPUTS) - INPUTS[:, :1]) ** 2))(model))
    return jax.tree.leaves(nnx.state(model))


def check_split_layers(rt):
    model, split = Net(), rt.cluster.with_model_split(1)
    for layer, index in ((model.first, 0), (model.norm, 1), (model.last, 1)):
        rt.place(layer, split.worker_device_in_model_split(index))
    assert (index_of(model.first(jnp.asarray(INPUTS))), index_of(model(INPUTS))) == (2, 3)
    plain = Net()
    plain(INPUTS)
    for ours, theirs in zip(trained(model), trained(plain), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)
    layers = (model.first.kernel, model.norm.mean, model.last.kernel)
    assert [index_of(variable[...]) for variable in layers] == [2, 3, 3]
    assert rt.locate(model)["last.bias"] == DEVICES[3]


def check_gradients_go_back_to_the_variables(rt):
    params = rt.place(
        {"a": jnp.ones(8), "b": jnp.ones(8), "own": jax.device_put(jnp.ones(8), jax.devices()[3])}
    )
    assert jax.tree.map(index_of, params) == {"a": 0, "b": 1, "own": 3}
    gradients = jax.grad(lambda p: sum(map(jnp.sum, rt.to_device(p, DEVICES[2]).values())))(params)
    assert jax.tree.map(index_of, gradients) == jax.tree.map(index_of, params)


def main():
    check_placers("jax", jnp.asarray, index_of)
    with dc.init("jax", cluster=CLUSTER) as rt:
        check_split_layers(rt)
        check_gradients_go_back_to_the_variables(rt)
    for specs in ({"ps": JobSpec(name="ps")}, {"worker": JobSpec(replicas=2)}):
        with pytest.raises(dc.UnsupportedError, match='mode = "sync"'):
            dc.init("jax", cluster=dc.Cluster(mode="async", **specs))


if __name__ == "__main__":
    main()
