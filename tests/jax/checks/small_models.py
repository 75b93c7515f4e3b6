"""Tiny models of the usual families, with sizes that do not divide. Each has a `losses` function."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

VOCABULARY, LENGTH, WIDTH, HEADS, HIDDEN = 37, 6, 32, 4, 45


def drawn(shapes):
    """Fill a tree of shapes from NumPy, as JAX would compile a generator for each. Vectors are positive."""
    rng = np.random.default_rng(0)
    limits = {1: (0.5, 1.0)}
    return jax.tree.map(
        lambda s: jnp.asarray(rng.uniform(*limits.get(s.ndim, (-0.3, 0.3)), s.shape).astype(s.dtype)), shapes
    )


def quickly(kind):
    graph, shapes = nnx.split(nnx.eval_shape(kind))
    return nnx.merge(graph, drawn(shapes))


def token_losses(logits, batch):
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])


def rotate(x):
    angles = jnp.arange(x.shape[1])[:, None, None] * 0.1 ** jnp.arange(x.shape[-1] // 2)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate(
        [a * jnp.cos(angles) - b * jnp.sin(angles), a * jnp.sin(angles) + b * jnp.cos(angles)], -1
    )


class GroupedAttention(nnx.Module):
    def __init__(self, rngs):
        self.head_dim = WIDTH // HEADS
        self.q_proj = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs)
        self.k_proj = nnx.Linear(WIDTH, WIDTH // 2, use_bias=False, rngs=rngs)
        self.v_proj = nnx.Linear(WIDTH, WIDTH // 2, use_bias=False, rngs=rngs)
        self.o_proj = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs)

    def __call__(self, x):
        q, k, v = (
            f(x).reshape(*x.shape[:2], -1, self.head_dim) for f in (self.q_proj, self.k_proj, self.v_proj)
        )
        return self.o_proj(
            jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True).reshape(x.shape)
        )


class Llama(nnx.Module):
    """The output layer shares the embedding's variable."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.norms = nnx.List([nnx.RMSNorm(WIDTH, rngs=rngs) for _ in range(2)])
        self.attn = GroupedAttention(rngs)
        self.gate = nnx.Linear(WIDTH, HIDDEN, use_bias=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, HIDDEN, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(HIDDEN, WIDTH, use_bias=False, rngs=rngs)
        self.output = self.embed.embedding

    def losses(self, batch):
        x = self.embed(batch["tokens"])
        x += self.attn(self.norms[0](x))
        h = self.norms[1](x)
        return token_losses((x + self.down(nnx.silu(self.gate(h)) * self.up(h))) @ self.output.T, batch)


class Bert(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.position = nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.attn = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.norms = nnx.List([nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(2)])
        self.up = nnx.Linear(WIDTH, HIDDEN, rngs=rngs)
        self.down = nnx.Linear(HIDDEN, WIDTH, rngs=rngs)

    def losses(self, batch):
        x = self.embed(batch["tokens"]) + self.position(jnp.arange(LENGTH))
        x = self.norms[0](x + self.attn(x))
        return token_losses(self.embed.attend(self.norms[1](x + self.down(nnx.gelu(self.up(x))))), batch)


class Gpt2(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        embed = linen.Embed(VOCABULARY, WIDTH, name="embed")
        x = embed(tokens) + linen.Embed(LENGTH, WIDTH, name="position")(jnp.arange(LENGTH))
        attention = linen.MultiHeadDotProductAttention(HEADS, name="attn")
        x += attention(linen.LayerNorm()(x), mask=linen.make_causal_mask(tokens))
        x += linen.Dense(WIDTH, name="down")(linen.gelu(linen.Dense(HIDDEN, name="up")(linen.LayerNorm()(x))))
        return embed.attend(x)

    @linen.nowrap
    def random_variables(self):
        return drawn(jax.eval_shape(lambda: self.init(jax.random.key(0), jnp.zeros((1, LENGTH), jnp.int32))))

    @linen.nowrap
    def losses(self, variables, batch):
        return token_losses(self.apply(variables, batch["tokens"]), batch)


class ConvNet(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = nnx.Conv(3, 10, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(10, momentum=0.5, rngs=rngs)
        self.second = nnx.Conv(10, 13, (3, 3), strides=2, rngs=rngs)
        self.head = nnx.Linear(13, 5, rngs=rngs)

    def losses(self, batch):
        x = jnp.tanh(self.second(jnp.tanh(self.norm(self.first(batch["images"])))))
        return token_losses(self.head(x.mean((1, 2))), batch)


class Mlp(nnx.Module):
    """No rule splits `gain`, which multiplies split features, so XLA would split its gradient."""

    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.up = nnx.Linear(4, 6, rngs=rngs)
        self.gain = nnx.Param(jnp.ones(6))
        self.down = nnx.Linear(6, 5, rngs=rngs)
        self.unused = nnx.Param(jnp.ones(3))

    def losses(self, x):
        return (self.down(jnp.tanh(self.up(x)) * self.gain) - 1) ** 2
