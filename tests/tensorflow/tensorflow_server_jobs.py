"""Jobs with parameter servers on TensorFlow. See tests/support/server_jobs.py."""

import keras
import numpy as np
import psutil
import pytest
import server_jobs as shared
import tensorflow as tf
from forked_jobs import on
from keras import layers
from placement_checks import CLUSTER, DEVICES, check_placers

import distcore as dc
import distcore_tensorflow.backend
import distcore_tensorflow.roles  # noqa: F401

BACKEND = "tensorflow"


def build(seed):
    keras.utils.set_random_seed(seed)
    stack = [
        layers.Dense(8, use_bias=False, name="hidden"),
        layers.BatchNormalization(name="norm"),
        layers.Activation("tanh"),
        layers.Dense(2, name="out"),
    ]
    return keras.Sequential([keras.Input((4,)), *stack], name="net"), keras.optimizers.Adam(0.02)


def stepper(model, optimizer):
    @tf.function(autograph=False)
    def train(inputs, targets):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(inputs, training=True) - targets))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    if not optimizer.built:
        optimizer.build(model.trainable_variables)
    return lambda *batch: float(train(*batch))


def weights(model):
    return model.get_weights()


def counter(rt):
    vector = rt.place(tf.Variable(tf.zeros(1000)), "/job:ps/task:1")
    vector, optimizer = rt.distribute(vector, optimizer=keras.optimizers.SGD(1.0))
    return vector, tf.function(lambda: optimizer.apply([tf.ones(1000)], [vector]), autograph=False)


def check_state_is_on_the_servers(rt, model, optimizer):
    assert [each.value.device for each in model.weights] == shared.least_loaded(weights(model))
    slots = [each.value.device for each in optimizer.variables]
    assert slots[2:] == [each.value.device for each in model.trainable_weights for _ in range(2)]
    assert set(slots[:2]) <= set(shared.SERVERS)
    assert list(rt.locate(optimizer).values()) == slots
    assert int(optimizer.iterations) == 26


def check_every_task_is_bound_to_loopback():
    """Call it while the others are running. A socket that listens has had its address from the start."""
    for task in psutil.Process().parent().children():
        sockets = task.net_connections("tcp")
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} <= {"127.0.0.1"}


def check_no_step_goes_uncounted(rt, model, optimizer):
    train = stepper(model, optimizer)
    list(rt.steps(0))
    train(*shared.batch(0))
    for step in rt.steps(40):
        train(*shared.batch(step))
    assert int(optimizer.iterations) == 26 + 2 + 40


def check_updates_run_on_the_servers(model, optimizer):
    variables = model.trainable_variables
    update = tf.function(lambda: optimizer.apply(list(map(tf.zeros_like, variables)), variables))
    roots = [op for op in update.get_concrete_function().graph.get_operations() if op.type == "Sqrt"]
    assert {op.device for op in roots} == set(shared.SERVERS)


def check_eager_code_and_fit(rt):
    with tf.device(shared.SERVERS[1]):
        table = layers.Embedding(5, 2, embeddings_initializer="zeros")
        table.build(())
    model = keras.Sequential([keras.Input((), dtype="int32"), table])
    model.compile(keras.optimizers.SGD(0.25), lambda targets, outputs: tf.reduce_sum(outputs, axis=-1))
    assert not model.predict(np.zeros(1, np.int32), verbose=0).any()
    model = rt.distribute(model)
    assert list(rt.locate(model).values()) == [shared.SERVERS[1]]
    model.fit(np.full(4, rt.cluster.rank, np.int32), np.zeros(4), batch_size=2, verbose=0)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(table(tf.constant([4, 4])))
    gradients = tape.gradient(loss, model.trainable_variables)
    model.optimizer.apply(gradients)
    with pytest.raises(dc.ArgumentError, match="on this worker alone"):
        keras.optimizers.Adam().apply(gradients, model.trainable_variables)
    list(rt.steps(0))
    np.testing.assert_allclose(model.predict(np.arange(5), verbose=0)[:, 0], [-0.5, -0.5, 0, 0, -1])
    return model


def check_dropout_differs(rt, folder):
    model = rt.distribute(
        keras.Sequential([keras.Input((100,)), layers.Dropout(0.5, seed=1), layers.PReLU()])
    )
    np.save(folder / f"mask {rt.cluster.rank}", model(tf.ones((1, 100)), training=True))
    list(rt.steps(0))
    assert (np.load(folder / "mask 0.npy") != np.load(folder / "mask 1.npy")).any()


def job_training(kit, folder):
    fitted = []

    def more(rt, model, optimizer):
        check_state_is_on_the_servers(rt, model, optimizer)
        check_every_task_is_bound_to_loopback()
        check_no_step_goes_uncounted(rt, model, optimizer)
        check_updates_run_on_the_servers(model, optimizer)
        fitted.append(check_eager_code_and_fit(rt))
        check_dropout_differs(rt, folder)

    shared.training(kit, folder, more)
    for model in fitted:  # What Keras traced over the servers' variables must not outlive them.
        model.fit(np.full(2, 2, np.int32), np.zeros(2), batch_size=2, verbose=0)
        np.testing.assert_allclose(model.predict(np.arange(5), verbose=0)[:, 0], [-0.5, -0.5, -0.25, 0, -1])


@on(servers=1, workers=1, ps={"cpus_per_replica": 2}, worker={"cpus_per_replica": 2, "devices_per_split": 2})
def job_several_devices_in_each_task(kit, folder):
    """Variables go to both of the server's devices, while a layer computes on the worker's second."""
    with dc.init(BACKEND) as rt:
        if rt.cluster.is_worker:
            model, optimizer = build(seed=0)
            second = rt.cluster.worker_device_in_model_split(1)
            rt.place(model.layers[-1], second)
            rt.distribute(model, optimizer=optimizer)
            assert {each.value.device for each in model.weights} == set(
                rt.cluster.list_devices(rt.cluster.ps)[0]
            )
            assert model(shared.batch(0)[0]).device == second
            shared.take_turns(rt, stepper(model, optimizer), 0, 3)
            shared.assert_same(weights(model), shared.on_one_device(kit, 3))


class Scale(tf.Module):
    def __init__(self):
        self.factor = tf.Variable(2.0)

    def __call__(self, inputs):
        return self.factor * inputs


@on(servers=0, workers=1)
def job_placement_in_one_process(kit, folder):
    check_placers(BACKEND, tf.Variable, lambda variable: DEVICES.index(variable.device))
    with dc.init(BACKEND, cluster=CLUSTER) as rt:
        (model, optimizer), split = build(seed=0), rt.cluster.with_model_split(1)
        for layer, index in zip(model.layers, (0, 0, 1, 1), strict=True):
            rt.place(layer, split.worker_device_in_model_split(index))
        inputs = tf.constant(shared.batch(0)[0])
        assert (model.layers[0](inputs).device, model(inputs).device) == (DEVICES[2], DEVICES[3])
        graph = tf.function(model, autograph=False).get_concrete_function(inputs).graph
        assert [op.device for op in graph.get_operations() if op.type == "MatMul"] == [
            "/device:CPU:2",
            "/device:CPU:3",
        ]
        shared.take_turns(rt, stepper(model, optimizer), 0, 3)
        shared.assert_same(weights(model), shared.on_one_device(kit, 3))
        assert [each.value.device for each in model.weights] == [DEVICES[2]] * 5 + [DEVICES[3]] * 2
        assert optimizer.variables[-1].value.device == DEVICES[3]

        unbuilt, module = rt.place(layers.Dense(1), DEVICES[1]), rt.place(Scale(), DEVICES[2])
        assert (unbuilt(inputs).device, unbuilt.kernel.value.device) == (DEVICES[1], DEVICES[1])
        assert (module(inputs).device, module.factor.device) == (DEVICES[2], DEVICES[2])
        with tf.device("CPU:3"):
            own = tf.Variable(1.0)
        assert rt.place([own, tf.Variable(1.0)])[0].device == DEVICES[3]
        assert rt.to_device(inputs, DEVICES[1]).device == DEVICES[1]


@on(servers=1, workers=1)
def job_starting_too_late(kit, folder):
    tf.constant(1)
    with pytest.raises(dc.BackendError, match=r"Call dc\.init first"):
        dc.init(BACKEND)
