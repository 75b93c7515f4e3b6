import keras
import tensorflow as tf
from keras import layers
from released_runs import BATCH_SIZE, EXAMPLES, PLAN


def start(rt, seed):
    keras.utils.set_random_seed(seed)
    tf.random.get_global_generator().reset_from_seed(seed)
    model = keras.Sequential([keras.Input((6,)), layers.Dense(10, name="up"), layers.Dense(3)])
    rate = keras.optimizers.schedules.ExponentialDecay(0.02, 3, 0.5)
    model, optimizer = rt.distribute(model, PLAN, optimizer=keras.optimizers.Adam(rate))
    tf.random.set_seed(0)
    examples = tf.data.Dataset.from_tensor_slices(EXAMPLES)
    return {
        "model": model,
        "optimizer": optimizer,
        "input": rt.shard_batches(examples.shuffle(len(EXAMPLES), seed=1).batch(BATCH_SIZE)),
        "generator": tf.random.Generator.from_seed(seed + rt.rank),
    }


def step(rt, state, batch):
    variables = state["model"].trainable_variables
    with tf.GradientTape() as tape:
        loss = rt.mean(tf.square(state["model"](batch) - 1))
    state["optimizer"].apply(tape.gradient(loss, variables), variables)


def tensors(state):
    variables = [*state["model"].weights, *state["optimizer"].variables]
    return {str(number): variable for number, variable in enumerate(variables)}


def draws(state):
    """A generator's draws are the same on all ranks, so its own state stands for them."""
    return [*state["generator"].state.numpy().tolist(), float(tf.random.get_global_generator().uniform(()))]
