"""Train a byte-level transformer with Flax NNX and Optax.

distcore run -n 2 docs/examples/train_jax.py
"""

import byte_lm
import jax
import jax.numpy as jnp
import optax
from byte_lm import BLOCKS, CONTEXT, HEADS, NORM_EPSILON, VOCABULARY, WIDTH
from flax import nnx

import distcore as dc


def from_path(path):
    """Return an initializer that gives the layer at this path the weights that all examples share."""
    return lambda key, shape, dtype: jnp.asarray(byte_lm.initial_matrix(path, *shape), dtype)


def dense(path, inputs, outputs, rngs, bias=True):
    return nnx.Linear(inputs, outputs, use_bias=bias, kernel_init=from_path(path), rngs=rngs)


def layer_norm(rngs):
    return nnx.LayerNorm(WIDTH, epsilon=NORM_EPSILON, use_fast_variance=False, rngs=rngs)


class Attention(nnx.Module):
    def __init__(self, path, rngs):
        self.head_dim = WIDTH // HEADS
        self.query = dense(f"{path}.query", WIDTH, WIDTH, rngs, bias=False)
        self.key = dense(f"{path}.key", WIDTH, WIDTH, rngs, bias=False)
        self.value = dense(f"{path}.value", WIDTH, WIDTH, rngs, bias=False)
        self.out = dense(f"{path}.out", WIDTH, WIDTH, rngs)

    def __call__(self, x):
        heads = [layer(x).reshape(*x.shape[:2], HEADS, -1) for layer in (self.query, self.key, self.value)]
        return self.out(jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape))


class Mlp(nnx.Module):
    def __init__(self, path, rngs):
        self.up = dense(f"{path}.up", WIDTH, 4 * WIDTH, rngs)
        self.down = dense(f"{path}.down", 4 * WIDTH, WIDTH, rngs)

    def __call__(self, x):
        return self.down(nnx.gelu(self.up(x), approximate=False))


class Block(nnx.Module):
    def __init__(self, path, rngs):
        self.attn_norm = layer_norm(rngs)
        self.attn = Attention(f"{path}.attn", rngs)
        self.mlp_norm = layer_norm(rngs)
        self.mlp = Mlp(f"{path}.mlp", rngs)

    def __call__(self, x):
        x = x + self.attn(self.attn_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class ByteModel(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, embedding_init=from_path("embed"), rngs=rngs)
        self.position = nnx.Embed(CONTEXT, WIDTH, embedding_init=from_path("position"), rngs=rngs)
        self.blocks = nnx.List([Block(f"blocks.{index}", rngs) for index in range(BLOCKS)])
        self.norm = layer_norm(rngs)
        self.head = dense("head", WIDTH, VOCABULARY, rngs)

    def __call__(self, tokens):
        x = self.embed(tokens) + self.position(jnp.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def main():
    options = byte_lm.parse_options(__doc__)
    with dc.init("jax") as rt:  # distcore
        model = ByteModel(nnx.Rngs(0))
        adam = optax.adam(byte_lm.LEARNING_RATE, eps=byte_lm.ADAM_EPSILON)
        optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)
        model, optimizer = rt.distribute(  # distcore
            model, options.plan, optimizer=optimizer, **options.reduction
        )

        def loss_fn(model, tokens, targets):
            losses = optax.softmax_cross_entropy_with_integer_labels(model(tokens), targets)
            return rt.mean(losses)  # distcore

        @nnx.jit
        def train_step(model, optimizer, tokens, targets):
            loss, gradients = rt.value_and_grad(loss_fn)(model, tokens, targets)  # distcore
            optimizer.update(model, gradients)
            return loss

        state = {"model": model, "optimizer": optimizer, "loss": None}
        for step, batch in byte_lm.steps(rt, options, state):  # distcore
            state["loss"] = float(train_step(model, optimizer, *rt.shard_batch(batch)))  # distcore
            if rt.rank == 0:  # distcore
                byte_lm.report(options, step, state["loss"])


if __name__ == "__main__":
    main()
