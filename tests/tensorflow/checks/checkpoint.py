"""Keras models and optimizers, modules and datasets in checkpoints, on four processes."""

import shutil

import keras
import numpy as np
import tensorflow as tf
from keras import layers, optimizers

import distcore as dc
from distcore.checkpoint import load, save
from distcore.testing.checks.checkpoints import shared_folder


def unnamed(seed):
    """Keras gives the layers of each such model other names."""
    keras.utils.set_random_seed(seed)
    x = keras.Input((32,))
    hidden = layers.Dropout(0.5)(layers.Dense(33)(x))
    return keras.Model(x, layers.Dense(33)(hidden))


def weights(case, model):
    return [case.rt.gather(variable) for variable in model.weights]


def damaged_copy(case, path):
    if case.rt.rank == 0:
        copy = shutil.copytree(path, path / "copy")
        file = max(copy.glob("*.safetensors"))
        file.write_bytes(file.read_bytes()[:-9] + b"9" * 9)
    case.rt.barrier()
    return path / "copy"


def nudge(variables, optimizer):
    optimizer.apply([tf.sin(variable) + 2 for variable in variables], variables)


def check_a_resumed_keras_run_has_the_same_bits(case):
    rt = case.rt

    def start(seed, plan):
        rate = optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
        model, optimizer = rt.distribute(unnamed(seed), plan, optimizer=optimizers.Adam(rate))

        def step(x):
            with tf.GradientTape() as tape:
                loss = rt.mean(tf.square(model(x, training=True)))
            optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

        return {"model": model, "optimizer": optimizer}, step if plan is None else tf.function(step)

    for plan in None, dc.Plan(fsdp="data"):
        first, step = start(0, plan)
        batch = rt.shard_batch(case.random((8, 32)))
        step(batch)
        with shared_folder(case) as path:
            save(rt, path, first)
            step(batch)
            second, step = start(1, plan)
            with case.raises(dc.CheckpointError, "checksum"):
                load(rt, damaged_copy(case, path), second)
            load(rt, path, second)
            step(batch)
            case.equal(weights(case, second["model"]), weights(case, first["model"]))
            replica = load(rt, path, start(2, None)[0])["model"]
        seeds = rt.all_gather(replica.layers[2].seed_generator.state.value[:1])
        case.expect(len(set(seeds.numpy())) == rt.world_size, "every replica drops other values")


def check_any_keras_optimizer_resumes(case):
    for kind in (
        lambda: optimizers.SGD(0.1, 0.9, use_ema=True, gradient_accumulation_steps=2),
        lambda: optimizers.LossScaleOptimizer(optimizers.Adam(amsgrad=True), 2.0, 2),
        optimizers.Adafactor,
        optimizers.Nadam,
    ):
        states = [{"weights": [keras.Variable(np.full((3, 2), n, "f"))], "optimizer": kind()} for n in (1, 2)]
        for _ in range(3):
            nudge(*states[0].values())
        with shared_folder(case) as path:
            save(case.rt, path, states[0])
            load(case.rt, path, states[1])
        for state in states * 2:
            nudge(*state.values())
        case.equal(*([*state["weights"], *state["optimizer"].variables] for state in states))


def check_modules_generators_and_datasets(case):
    rt = case.rt

    def start(seed):
        module = tf.Module()
        module.w, module.inner = tf.Variable([seed]), {"v": tf.Variable([[seed + 0.5]])}
        module.tied, module.noise = module.w, tf.random.Generator.from_seed(seed + rt.rank)
        keras.utils.set_random_seed(0)
        tf.random.get_global_generator().reset_from_seed(seed)
        metric = keras.metrics.Mean()
        metric.update_state(seed)
        feed = rt.shard_batches(tf.data.Dataset.range(12).shuffle(12, seed=1).batch(4))
        return {"module": module, "metric": metric, "input": feed, "random": dc.checkpoint.GlobalGenerators()}

    def observe(state, batches):
        module, metric = state["module"], state["metric"]
        draws = [
            module.noise.normal(()),
            tf.random.get_global_generator().normal(()),
            keras.random.normal(()),
        ]
        return [module.tied, module.inner["v"], metric.result(), *draws, *batches]

    first = start(1)
    observe(first, first["input"])
    next(batches := iter(first["input"]))
    with shared_folder(case) as path:
        save(rt, path, first)
        expected = observe(first, batches)
        second = load(rt, path, start(2))
    case.equal(observe(second, second["input"]), expected)


def check_a_failed_load_leaves_an_optimizer_unbuilt(case):
    def start(n):
        weights = [keras.Variable(np.full((3, 2), n, "f")) for _ in range(2)]
        return {"weights": weights, "optimizer": optimizers.LossScaleOptimizer(optimizers.Adam())}

    first, second, untouched = start(1), start(2), start(2)
    nudge(first["weights"][:1], first["optimizer"])
    with shared_folder(case) as path:
        save(case.rt, path, first | {"step": 1})
        with case.raises(dc.CheckpointError, "extra"):
            load(case.rt, path, second)
    case.expect(not second["optimizer"].built)
    for state in second, untouched:
        nudge(*state.values())
    case.equal(*([*state["weights"], *state["optimizer"].variables] for state in (second, untouched)))


def check_a_variable_of_open_shape_takes_its_size(case):
    module, other = tf.Module(), tf.Module()
    module.seen, other.seen = (tf.Variable(x, shape=tf.TensorShape(None)) for x in ([1.0, 2.0], 0.0))
    with shared_folder(case) as path:
        save(case.rt, path, module)
        load(case.rt, path, other)
    case.equal(other.seen.numpy(), np.array([1, 2], "f"))
