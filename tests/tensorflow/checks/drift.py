"""Models and optimizers whose replicas drift apart, on two ranks with two devices each."""

import keras

import distcore as dc
from distcore.replicas import DriftError, check_replicas


def new_model():
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(6, name="up"), keras.layers.Dropout(0.5)])


def check_a_trained_model_has_not_drifted(case):
    rt = case.rt
    for plan in (None, dc.Plan(mesh={"data": -1, "model": 2}, rules={"up": {"out": "model"}})):
        model, optimizer = rt.distribute(new_model(), plan, optimizer=keras.optimizers.Adam())
        gradient = rt.value_and_grad(lambda model, rows: rt.mean(model(rows, training=True)[:, 0] ** 2))
        _, gradients = gradient(model, rt.shard_batch(case.random((8, 3))))
        optimizer.apply(gradients, model.trainable_variables)
        check_replicas(rt, {"model": model, "optimizer": optimizer})


def check_a_model_and_an_optimizer_that_one_rank_changes(case):
    keras.utils.set_random_seed(0)
    model, optimizer = new_model(), keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)
    check_replicas(case.rt, [model, optimizer])
    for variable in (model.weights[1], optimizer.variables[-1]):
        variable.assign(variable + case.rt.rank)
    with case.raises(
        DriftError, r"for 2 of.*'0.up.bias': rank 1 differs from rank 0, and there is no majority"
    ):
        check_replicas(case.rt, [model, optimizer])
