"""Which functions may run shard by shard. Those that may must give the answer for the whole batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from distcore_jax.parallel.data import rows

SHARDS = 3
BATCH = np.random.default_rng(0).normal(size=(6, 4, 6)).astype(np.float32)


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.linalg.norm(g),))

SEPARABLE = {
    "mean": jnp.mean,
    "size as a constant": lambda x: x / len(x),
    "flattened": lambda x: jax.nn.log_softmax(x.reshape(-1, 6)),
    "rows last": lambda x: x.T.cumsum(0),
    "sliced": lambda x: jnp.concatenate([x[:, 1:], x[:, :1]], 1)[:, ::-1, 0],
    "padded": lambda x: jnp.pad(x, [(0, 0), (1, 0), (0, 0)]),
    "stacked": lambda x: jnp.stack(jnp.split(x, 2, 1), 1),
    "looked up": lambda x: jnp.arange(6.0)[x.argmax(2)],
    "picked": lambda x: jnp.take_along_axis(x, x.argmin(2, keepdims=True), 2),
    "one hot": lambda x: jax.nn.one_hot(x.argmax(2), 6),
    "attention": lambda x: jax.nn.dot_product_attention(*[x.reshape(-1, 4, 2, 3)] * 3, is_causal=True),
    "convolved": lambda x: lax.conv(x, jnp.ones((2, 4, 3)), (1,), "SAME"),
    "pooled": lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 1), (1, 2, 1), "VALID"),
    "recurrent": lambda x: lax.scan(lambda h, step: (jnp.tanh(h + step), h), x[:, 0], x.swapaxes(0, 1))[1],
}
INSEPARABLE = {
    "maximum": jnp.max,
    "first row": lambda x: x[0],
    "reversed": lambda x: x[::-1],
    "rolled": lambda x: jnp.roll(x, 1, 0),
    "running sum": lambda x: x.cumsum(0),
    "sorted": lambda x: jnp.sort(x, 0),
    "doubled": lambda x: jnp.concatenate([x, x]),
    "tiled": lambda x: jnp.tile(x, (2, 1, 1)),
    "interleaved": lambda x: x.reshape(2, -1),
    "row numbers": lambda x: jnp.arange(len(x)),
    "constant rows": lambda x: x[:, 0, 0] * np.arange(len(x)),
    "shuffled": lambda x: x[x[:, 0].argmax(1)],
    "pairs": lambda x: x[:, 0] @ x[:, 1].T,
    "centred": lambda x: x - x.mean(0),
    "random": lambda x: x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape),
    "scanned over rows": lambda x: lax.scan(lambda total, row: (total + row, total), jnp.zeros((4, 6)), x)[1],
    "size in a loop": lambda x: lax.fori_loop(0, 2, lambda _, y: y / len(y), x),
    "size as a power": lambda x: x ** len(x),
    "size picks the operand": lambda x: [x + 1, x * 2][len(x) > 2],
    "custom gradient": clip_gradient,
}


def trace(function):
    whole, part = jax.make_jaxpr(function)(BATCH), jax.make_jaxpr(function)(BATCH[: len(BATCH) // SHARDS])
    rows.check(whole, part, SHARDS)
    return whole, part


@pytest.mark.parametrize("name", SEPARABLE)
def test_shards_give_the_whole_answer(name):
    whole, part = trace(SEPARABLE[name])

    def on_shard(x):
        return rows.evaluate(whole.jaxpr, part.jaxpr, [*whole.consts, x], lambda s: lax.psum(s, "i"), SHARDS)[
            0
        ]

    pieces = np.asarray(jax.jit(jax.vmap(on_shard, axis_name="i"))(np.stack(np.split(BATCH, SHARDS))))
    dim = rows.row_dim(whole.jaxpr.outvars[0], part.jaxpr.outvars[0], SHARDS)
    joined = pieces[-1] if dim is None else np.concatenate(pieces, dim)
    np.testing.assert_allclose(joined, jax.jit(SEPARABLE[name])(BATCH), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", INSEPARABLE)
def test_work_across_rows_is_found(name):
    with pytest.raises(rows.Inseparable):
        trace(INSEPARABLE[name])
