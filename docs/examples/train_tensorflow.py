"""Train a small byte-level transformer with TensorFlow and Keras, on any number of processes.

distcore run -n 2 docs/examples/train_tensorflow.py
"""

import byte_lm
import keras
import tensorflow as tf
from byte_lm import BLOCKS, CONTEXT, HEADS, NORM_EPSILON, VOCABULARY, WIDTH
from keras import layers

import distcore as dc


def initializer(path):
    return lambda shape, dtype: byte_lm.initial_matrix(path, *shape)


def dense(path, outputs, bias=True):
    return layers.Dense(outputs, use_bias=bias, kernel_initializer=initializer(path))


class Attention(layers.Layer):
    def __init__(self, path):
        super().__init__()
        self.head_dim = WIDTH // HEADS
        self.query = dense(f"{path}.query", WIDTH, bias=False)
        self.key = dense(f"{path}.key", WIDTH, bias=False)
        self.value = dense(f"{path}.value", WIDTH, bias=False)
        self.out = dense(f"{path}.out", WIDTH)

    def call(self, x):
        length = x.shape[1]
        query, key, value = (
            tf.reshape(layer(x), (-1, length, HEADS, self.head_dim))
            for layer in (self.query, self.key, self.value)
        )
        mixed = keras.ops.dot_product_attention(query, key, value, is_causal=True)
        return self.out(tf.reshape(mixed, (-1, length, WIDTH)))


class MLP(layers.Layer):
    def __init__(self, path):
        super().__init__()
        self.up = dense(f"{path}.up", 4 * WIDTH)
        self.down = dense(f"{path}.down", WIDTH)

    def call(self, x):
        return self.down(tf.nn.gelu(self.up(x)))


class Block(layers.Layer):
    def __init__(self, path):
        super().__init__()
        self.attn_norm = layers.LayerNormalization(epsilon=NORM_EPSILON)
        self.attn = Attention(f"{path}.attn")
        self.mlp_norm = layers.LayerNormalization(epsilon=NORM_EPSILON)
        self.mlp = MLP(f"{path}.mlp")

    def call(self, x):
        x = x + self.attn(self.attn_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class LanguageModel(keras.Model):
    def __init__(self):
        super().__init__()
        self.embed = layers.Embedding(VOCABULARY, WIDTH, initializer("embed"))
        self.position = layers.Embedding(CONTEXT, WIDTH, initializer("position"))
        self.blocks = [Block(f"blocks.{index}") for index in range(BLOCKS)]
        self.norm = layers.LayerNormalization(epsilon=NORM_EPSILON)
        self.head = dense("head", VOCABULARY)

    def call(self, tokens):
        x = self.embed(tokens) + self.position(tf.range(tokens.shape[1]))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def main():
    options = byte_lm.parse_options(__doc__)
    with dc.init("tensorflow") as rt:  # distcore
        model = LanguageModel()
        model(tf.zeros((1, CONTEXT), tf.int32))
        optimizer = keras.optimizers.Adam(byte_lm.LEARNING_RATE, epsilon=byte_lm.ADAM_EPSILON)
        optimizer.build(model.trainable_variables)
        model, optimizer = rt.distribute(  # distcore
            model, options.plan, optimizer=optimizer, **options.reduction
        )

        @tf.function
        def train_step(tokens, targets):
            with tf.GradientTape() as tape:
                losses = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, model(tokens))
                loss = rt.mean(losses)  # distcore
            # Given a sparse gradient, Keras's Adam squares each slice on its own, unlike the others' Adam.
            gradients = map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_variables))
            optimizer.apply(list(gradients), model.trainable_variables)
            return loss

        state = {"model": model, "optimizer": optimizer, "loss": None}
        for step, batch in byte_lm.steps(rt, options, state):  # distcore
            state["loss"] = float(train_step(*rt.shard_batch(batch)))  # distcore
            if rt.rank == 0:
                byte_lm.report(options, step, state["loss"])


if __name__ == "__main__":
    main()
