"""Keras's `fit` on `rt.shard_batches`, with checkpoints within an epoch."""

import keras

from distcore import checkpoint
from distcore.testing.checks.checkpoints import shared_folder


def check_fit_on_a_feed_takes_every_step_also_after_a_load(case):
    def fit(path, saves_at=None, **options):
        def save(batch, logs):
            if int(model.optimizer.iterations) == saves_at:
                checkpoint.save(rt, path, state)

        model = rt.distribute(keras.Sequential([keras.Input((3,)), keras.layers.Dense(3)]))
        model.compile("sgd", "mse", metrics=["mae"], run_eagerly=True)
        feed = rt.shard_batches([(x, x)] * 4)
        state = {"model": model, "optimizer": model.optimizer, "input": feed}
        if saves_at is None:
            checkpoint.load(rt, path, state)
        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=save)]
        start = feed.epochs(3).start
        history = model.fit(feed, epochs=3, initial_epoch=start, callbacks=callbacks, verbose=2, **options)
        case.expect(all(history.history["loss"]), "an epoch without steps has no loss")
        return int(model.optimizer.iterations)

    rt, x = case.rt, case.rng.normal(size=(12, 3)).astype("f")
    with shared_folder(case) as path:
        steps = [fit(path, 2), fit(path), fit(path, 4, steps_per_epoch=4), fit(path)]
        steps += [fit(path, 4), fit(path)]
    case.expect(steps == [12] * 6, str(steps))
