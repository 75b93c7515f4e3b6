"""Small models in the styles that people write, none of which knows of distcore."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

VOCABULARY, LENGTH, WIDTH, HEAD = 37, 6, 32, 8


def split_heads(x):
    return tf.reshape(x, (-1, LENGTH, x.shape[-1] // HEAD, HEAD))


class LlamaAttention(layers.Layer):
    def __init__(self):
        super().__init__()
        self.head_dim = HEAD
        self.q_proj, self.o_proj = (layers.Dense(WIDTH, use_bias=False) for _ in range(2))
        self.k_proj, self.v_proj = (layers.Dense(WIDTH // 2, use_bias=False) for _ in range(2))
        # Large enough for tf.function to capture, rather than to copy into its graph.
        self.angles = tf.constant(np.arange(64)[:, None] * 100.0 ** -np.linspace(0, 1, HEAD // 2), tf.float32)

    def rotate(self, x):
        angles = self.angles[:LENGTH, None]
        (a, b), cos, sin = tf.split(x, 2, -1), tf.cos(angles), tf.sin(angles)
        return tf.concat([a * cos - b * sin, a * sin + b * cos], -1)

    def call(self, x):
        q, k, v = (split_heads(layer(x)) for layer in (self.q_proj, self.k_proj, self.v_proj))
        k, v = (tf.repeat(t, 2, 2) for t in (self.rotate(k), v))
        mixed = keras.ops.dot_product_attention(self.rotate(q), k, v, is_causal=True)
        return self.o_proj(tf.reshape(mixed, (-1, LENGTH, WIDTH)))


class Llama(keras.Model):
    def __init__(self):
        super().__init__()
        self.embed = layers.Embedding(VOCABULARY, WIDTH)
        self.norms = [layers.RMSNormalization() for _ in range(2)]
        self.attn = LlamaAttention()
        self.mlp = {name: layers.Dense(size) for name, size in [("gate", 40), ("up", 40), ("down", WIDTH)]}

    def call(self, tokens):
        x = self.embed(tokens)
        x += self.attn(self.norms[0](x))
        h = self.norms[1](x)
        x += self.mlp["down"](tf.nn.silu(self.mlp["gate"](h)) * self.mlp["up"](h))
        return tf.einsum("btd,vd->btv", x, self.embed.embeddings)


def llama():
    model = Llama()
    model(tf.zeros((1, LENGTH), tf.int32))
    return model


def bert():
    tokens = keras.Input((LENGTH,), dtype="int32")
    x = layers.Embedding(VOCABULARY - 1, WIDTH, mask_zero=True, name="words")(tokens)
    x = layers.LayerNormalization(name="norm")(x + layers.MultiHeadAttention(4, HEAD, name="attn")(x, x))
    h = layers.EinsumDense("btd,df->btf", (None, 40), "gelu", "f", name="up")(x)
    x = x + layers.Dense(WIDTH, name="down")(h)
    return keras.Model(tokens, layers.Dense(VOCABULARY, name="head")(x))


class Linear(tf.Module):
    def __init__(self, inputs, outputs):
        self.w = tf.Variable(tf.random.normal((inputs, outputs), stddev=0.2))
        self.b = tf.Variable(tf.zeros(outputs))

    def __call__(self, x):
        return x @ self.w + self.b


class Gpt2(tf.Module):
    def __init__(self):
        self.wte = tf.Variable(tf.random.normal((VOCABULARY, WIDTH), stddev=0.2))
        self.wpe = tf.Variable(tf.random.normal((LENGTH, WIDTH), stddev=0.2))
        self.c_attn, self.c_proj = Linear(WIDTH, 3 * WIDTH), Linear(WIDTH, WIDTH)
        self.mlp = [Linear(WIDTH, 40), Linear(40, WIDTH)]
        self.lm_head = self.wte

    def __call__(self, tokens):
        x = tf.nn.embedding_lookup(self.wte, tokens) + self.wpe[None]
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        q, k, v = map(split_heads, tf.split(self.c_attn((x - mean) * tf.math.rsqrt(variance + 1e-5)), 3, -1))
        causal = tf.linalg.band_part(tf.ones((LENGTH, LENGTH)), -1, 0) > 0
        scores = tf.where(causal, tf.einsum("bqhd,bkhd->bhqk", q, k) / HEAD**0.5, -1e9)
        x += self.c_proj(tf.reshape(tf.einsum("bhqk,bkhd->bqhd", tf.nn.softmax(scores), v), x.shape))
        x += self.mlp[1](tf.nn.gelu(self.mlp[0](x), approximate=True))
        return tf.matmul(x, self.lm_head, transpose_b=True)


def convolutional():
    return keras.Sequential(
        [
            keras.Input((6, 6, 2)),
            layers.Conv2D(8, 3, use_bias=False, name="conv"),
            layers.BatchNormalization(momentum=0.5, name="norm"),
            layers.ReLU(),
            layers.MaxPool2D(),
            layers.Flatten(),
            layers.Dense(5, name="head"),
        ]
    )


def perceptron():
    stack = [layers.Dense(48, "tanh", name="up"), layers.Dense(5, name="down")]
    return keras.Sequential([keras.Input((WIDTH,)), *stack])


def seeded(factory, seed=0):
    def make():
        keras.utils.set_random_seed(seed)
        return factory()

    return make
