import common
import keras
import tensorflow as tf
from keras import layers


class Zoo(keras.Layer):
    def __init__(self):
        super().__init__()
        self.embed = layers.Embedding(11, 8)
        self.square = layers.Dense(8)
        self.dense = layers.Dense(131)
        self.line = layers.Conv1D(8, 2)
        self.conv = layers.Conv2D(4, (2, 3))
        self.up = layers.Conv2DTranspose(4, (2, 3), 2)
        self.depthwise = layers.DepthwiseConv2D(2, depth_multiplier=2)
        self.layer = layers.LayerNormalization(epsilon=common.NORM_EPSILON)
        self.batch = layers.BatchNormalization(epsilon=common.NORM_EPSILON)
        self.group = layers.GroupNormalization(2, epsilon=common.NORM_EPSILON)
        self.rms = layers.RMSNormalization(epsilon=common.NORM_EPSILON)
        self.attn = layers.MultiHeadAttention(2, 4)
        self.stack = keras.Sequential([layers.Dense(8), layers.ReLU(), layers.Dense(8)])

    def call(self, text):
        found = {name: getattr(self, name)(tf.constant(common.IMAGE)) for name in common.IMAGE_LAYERS}
        found |= {name: getattr(self, name)(text) for name in common.TEXT_LAYERS if name != "attn"}
        return found | {"embed": self.embed(tf.constant(common.TOKENS)), "attn": self.attn(text, text)}


def build(seed):
    outputs(model := Zoo())
    for number, variable in enumerate(model.weights):
        variable.assign(common.starting_values(variable.shape, number, seed))
    return model


def optimizers(model):
    return {
        "adam": keras.optimizers.AdamW(common.RATE, weight_decay=0.0, epsilon=common.EPSILON),
        "sgd": keras.optimizers.SGD(common.RATE, common.MOMENTUM),
    }


def step(model, optimizer):
    variables = model.trainable_variables
    optimizer.apply([tf.square(variable) + 0.1 for variable in variables], variables)


def weights(model):
    return model.weights


def moments(model, adam):
    first = [variable for variable in adam.variables if variable.name.endswith("_momentum")]
    return list(zip(model.trainable_variables, first, strict=True))


def outputs(model):
    return model(tf.constant(common.TEXT))


def flattening(seed):
    parts = [layers.Conv2D(3, 2, name="first"), layers.Flatten(), layers.Dense(7, name="down")]
    parts += [layers.Dense(12, name="up"), layers.Reshape((2, 3, 2)), layers.Conv2D(1, 2, name="last")]
    flattened_output(model := keras.Sequential(parts))
    for number, variable in enumerate(model.weights):
        variable.assign(common.starting_values(variable.shape, number, seed))
    return {"model": model, "adam": optimizers(model)["adam"]}


def flattened_output(model):
    return model(tf.constant(common.IMAGE)).numpy()


def scheduled_sgd(model):
    return keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 9), common.MOMENTUM)
