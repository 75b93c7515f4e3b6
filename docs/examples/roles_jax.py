"""Train with synchronous workers and an evaluator, on JAX, which has no parameter servers.

distcore run --cluster docs/examples/clusters/evaluated.toml docs/examples/roles_jax.py /tmp/spirals
"""

import itertools

import jax
import numpy as np
import optax
import spirals
from spirals import CLASSES, WIDTH

import distcore as dc


def initial_params():
    random = np.random.default_rng(0)
    return [
        {"kernel": random.normal(0, rows**-0.5, (rows, columns)), "bias": np.zeros(columns)}
        for rows, columns in itertools.pairwise([2, WIDTH, WIDTH, CLASSES])
    ]


def losses(params, points, labels):
    for layer in params:
        logits = points @ layer["kernel"] + layer["bias"]
        points = jax.nn.tanh(logits)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def train(rt, params, manager, options):
    params, optimizer = rt.distribute(params, optimizer=optax.adam(spirals.LEARNING_RATE))
    gradients_of = rt.value_and_grad(lambda params, batch: rt.mean(losses(params, *batch)))

    @jax.jit
    def train_step(state, batch):
        _, gradients = gradients_of(state["model"], batch)
        updates, moments = optimizer.update(gradients, state["optimizer"])
        return {"model": optax.apply_updates(state["model"], updates), "optimizer": moments}

    done, state = manager.restore({"model": params, "optimizer": optimizer.init(params)})
    for step in rt.steps(options.steps, start=done):
        state = train_step(state, rt.shard_batch(spirals.batch(step)))
        manager.maybe_save(step + 1, state)
    manager.finish(options.steps, state)
    print(f"ran {options.steps - done} steps")


def evaluate(params, manager):
    for step, state in manager.follow({"model": params}, allow_extra=True):
        print(f"step {step}: held-out loss {losses(state['model'], *spirals.held_out()).mean():.4f}")


def main():
    options = spirals.parse_options(__doc__)
    with (
        dc.init("jax") as rt,
        dc.checkpoint.Manager(rt, options.directory, every=options.save_every) as manager,
    ):
        params = jax.tree.map(jax.numpy.float32, initial_params())
        if rt.cluster.is_evaluator:
            return evaluate(params, manager)
        return train(rt, params, manager, options)


if __name__ == "__main__":
    main()
