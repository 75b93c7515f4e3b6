"""Unmodified models under plans on four devices, against one device."""

import functools
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import small_models as models
import tensorflow as tf
from keras import layers
from small_models import LENGTH, VOCABULARY, WIDTH, seeded

from distcore import Plan
from distcore.errors import ArgumentError, PlanError, ShardingError, UnsupportedError

IN, OUT = {"in": "model"}, {"out": "model"}
PAIRS = {"data": 2, "model": 2}
HYBRID = Plan(PAIRS, {"up": OUT, "down": OUT}, fsdp="data")
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}


def adam(_=None, **options):
    return keras.optimizers.Adam(0.01, epsilon=1e-5, **options)


def cross_entropy(model, batch):
    x, labels = batch
    logits = model(x, training=True) if isinstance(model, keras.Model) else model(x)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def text(case):
    return [tuple(case.rng.integers(VOCABULARY - 1, size=(2, 4, LENGTH), dtype=np.int32)) for _ in range(3)]


def labelled(case, rows, shape=(WIDTH,)):
    return case.rng.normal(size=(rows, *shape)).astype(np.float32), case.rng.integers(
        5, size=rows, dtype=np.int32
    )


def matches(case, plan, factory, batches, optimizer=adam):
    result = case.rt.compare(plan, seeded(factory), optimizer, cross_entropy, batches)
    case.expect(result and result.steps == len(batches), f"{plan}: {result}")


def stored_shape(variable):
    """Asks TensorFlow itself what a device holds."""
    value = tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
    return tuple(tf.experimental.dtensor.unpack(value)[0].shape)


def check_llama_with_tensor_parallelism_and_fsdp(case):
    rules = {"attn.[qkv]_proj": OUT, "attn.o_proj": IN, "mlp.down": IN, "mlp.*": OUT, "embed": IN}
    matches(case, Plan(PAIRS, rules, fsdp="data"), models.llama, text(case))


def check_bert_with_tensor_parallelism(case):
    rules = {"attn": OUT, "up": OUT, "down": IN, "words": IN, "head": OUT}
    matches(case, Plan({"model": 4}, rules), models.bert, text(case), lambda _: adam(global_clipnorm=0.5))


def check_gpt2_on_three_axes(case):
    rules = {"c_attn": OUT, "c_proj": IN, "mlp.0": {"out": ["copy", "model"]}, "mlp.1": IN}
    plan = Plan({"data": 2, "copy": 1, "model": 2}, rules | {"lm_head": ["data", "model"]}, fsdp="data")
    matches(case, plan, models.Gpt2, text(case), lambda _: adam(weight_decay=0.1, clipnorm=0.1))


def check_batch_norm_uses_the_global_batch(case):
    batches = [labelled(case, 8, (6, 6, 2)) for _ in range(3)]
    for plan in (Plan(), Plan(PAIRS, {"conv": OUT, "head": IN})):
        matches(case, plan, models.convolutional, batches)


def check_adafactor_sees_no_padding_with_two_batch_axes(case):
    batches = [labelled(case, 4) for _ in range(2)]
    plan = Plan({"data": 2, "shard": 2}, {"down.kernel": ["-", "shard"]}, "shard", batch=["data", "shard"])
    matches(case, plan, models.perceptron, batches, lambda _: keras.optimizers.Adafactor(0.1))


def check_compare_names_the_parameter_that_differs(case):
    def make():
        model = seeded(models.perceptron)()
        made.append(model)
        model.layers[1].bias.constraint = functools.partial(tf.add, float(len(made)))
        return model

    made = []
    result = case.rt.compare(None, make, adam, cross_entropy, [labelled(case, 4)])
    case.expect(not result and result.parameter == "down.bias", str(result))


def check_a_rank_holds_only_its_share(case):
    rt = case.rt
    shares = [(WIDTH // 2, 24), (24,), (48, 3), (3,)]
    model, before, after = seeded(models.perceptron, rt.rank)(), adam(), adam()
    before.build(model.trainable_variables)
    before.variables[2].assign(tf.fill((WIDTH, 48), rt.rank + 1.0))
    rt.distribute(model, HYBRID, optimizer=before)
    after.build(model.trainable_variables)
    case.expect(list(map(stored_shape, model.weights)) == shares)
    for optimizer in (before, after):
        slots = list(map(stored_shape, optimizer.variables[2:]))
        case.expect(sorted(slots) == sorted(2 * shares), str(slots))
    case.equal(before.variables[2], np.ones((WIDTH, 48), np.float32))
    first = seeded(models.perceptron)().get_weights()
    case.equal(model.get_weights(), first)
    spec = rt.spec_of(model.weights[2])
    case.expect(spec.dims == (None, "model"), str(spec))
    case.placed(model.weights[2], first[2], spec)
    case.equal(rt.distribute(model).get_weights(), first, "back under data parallelism")


def check_create_gives_the_weights_of_one_device(case):
    def factory():
        model = seeded(models.perceptron, case.rt.rank)()
        model.weights[0].assign_add(tf.ones((WIDTH, 48)))
        seen.append((model(tf.ones((1, WIDTH))), tf.raw_ops.VariableShape(input=model.weights[0].handle)))
        return model

    rt, seen = case.rt, []
    reference = seeded(models.perceptron)()
    reference.weights[0].assign_add(tf.ones((WIDTH, 48)))
    model = rt.create(factory, HYBRID)
    case.expect(np.prod(seen[0][1]) == WIDTH * 48 // rt.world_size, "the factory held the whole kernel")
    case.equal(model.get_weights(), reference.get_weights())
    handle = model.weights[0].handle
    case.expect(rt.distribute(model, HYBRID).weights[0].handle is handle)


def check_an_eager_loop_with_missing_and_sparse_gradients(case):
    rt, start, rows = case.rt, case.random((5, 2)), np.array([0, 3, 3, 3], np.int32)
    model = rt.distribute({"table": start, "unused": start}, Plan(PAIRS, {"*": ["model", "-"]}))
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.gather(model["table"], rt.shard_batch(rows)) * tf.ones((4, 2)))
    gradients = tape.gradient(loss, model)
    counts = np.bincount(rows, minlength=5).astype(np.float32)[:, None].repeat(2, 1)
    case.expect(gradients["unused"] is None)
    case.expect(f"{loss:.1f}" == f"{float(loss):.1f}")
    case.equal(tf.where(start > 0, model["table"], np.zeros_like(start)), np.maximum(start, 0))
    case.equal(gradients["table"], counts)
    keras.optimizers.SGD(1.0).apply([gradients["table"]], [model["table"]])
    case.equal(model, {"table": start - counts, "unused": start})
    if rt.world_size > 1:
        with case.raises(ShardingError, "differs between ranks"):
            model["table"] * tf.fill((5, 2), float(rt.rank))


def check_a_method_that_was_traced_before_is_traced_anew(case):
    class Traced(models.Linear):
        @tf.function
        def __call__(self, x):
            return super().__call__(x)

    def called():
        model = Traced(WIDTH, 5)
        model(tf.zeros((4, WIDTH)))
        return model

    matches(case, Plan(PAIRS, {"w": ["-", "model"]}), called, [labelled(case, 4)])


def check_dropout_differs_by_replica_and_agrees_between_copies(case):
    rt = case.rt
    model = keras.Sequential([keras.Input((64,)), layers.Dropout(0.5, seed=rt.rank)])
    rt.distribute(model, Plan(PAIRS))
    drop, x = tf.function(lambda x: model(x, training=True)), rt.shard_batch(np.ones((2, 64), np.float32))
    masks = [rt.all_gather(np.concatenate(rt.local_shards(drop(x)))).reshape(2, 2, 64) for _ in range(2)]
    case.equal(masks[0][:, 0], masks[0][:, 1])
    case.expect((masks[0][0] != masks[0][1]).any() and (masks[0] != masks[1]).any())


def check_fit_and_evaluate_take_global_input(case):
    def compiled(model, eager):
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(adam(), loss, metrics=["accuracy"], run_eagerly=eager)
        return model

    def run(model, feed):
        # Each epoch of the arrays is one batch, so the order of its rows makes no difference.
        logs = [model.fit(x[:8], y[:8], epochs=2, verbose=0).history]
        logs += [model.fit(feed, validation_data=feed, epochs=2, shuffle=False, verbose=0).history]
        return logs, model.evaluate(x, y, batch_size=8, verbose=0), model.get_weights()

    rt, (x, y) = case.rt, labelled(case, 11)
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(8)
    expected = run(compiled(seeded(models.perceptron)(), True), dataset)
    for plan in (None, HYBRID):
        model = compiled(rt.distribute(seeded(models.perceptron, rt.rank)(), plan), plan is None)
        case.close(run(model, rt.shard_batches(dataset, remainder="pad")), expected, str(plan), **TOLERANCE)
    alone = seeded(models.perceptron)()
    alone.set_weights(expected[2])
    case.close(model.predict(x[:8], verbose=0), alone(x[:8]), **TOLERANCE)
    if rt.world_size > 1:
        with case.raises(ArgumentError, "differs between ranks"):
            model.evaluate(x + rt.rank, y, verbose=0)
        with ThreadPoolExecutor(1) as pool, case.raises(UnsupportedError, "fit or evaluate works only"):
            pool.submit(model.evaluate, x, y, verbose=0).result()


def check_what_cannot_work_is_refused(case):
    rt = case.rt
    with case.raises(PlanError, "through an attention head"):
        rt.distribute(models.llama(), Plan({"model": 4}, {"attn.k_proj": OUT}))
    with case.raises(PlanError, "matches no layer"):
        rt.distribute(models.perceptron(), Plan(PAIRS, {"upp": OUT}))
    with case.raises(ArgumentError, "is not built"):
        rt.distribute(models.Llama(), Plan(fsdp="data"))
    model, outside = rt.distribute({"w": np.float32(2)}, Plan(PAIRS)), tf.Variable(1.0)
    with tf.GradientTape() as tape:
        loss = model["w"] * outside
    with case.raises(ArgumentError, "is not distributed"):
        tape.gradient(loss, [model["w"], outside])
    with case.raises(UnsupportedError, "compression="):
        rt.distribute(models.perceptron(), HYBRID, compression="fp16")


def splits(case, factory, rules):
    layout = Plan({"model": 2}, rules).apply(case.rt.backend.parameters_of(factory), 2)
    return {path: spec.dims for path, spec in layout.specs.items() if not spec.is_replicated}


def check_attention_is_described_as_a_whole_and_by_projection(case):
    expected = {"attn.attention_output.kernel": ("model", None, None)}
    for name in ("query", "key", "value"):
        expected |= {f"attn.{name}.kernel": (None, "model", None), f"attn.{name}.bias": ("model", None)}
    for rules in ({"attn": OUT}, {"attn.attention_output": IN, "attn.*": OUT}):
        case.expect((found := splits(case, models.bert, rules)) == expected, str(found))
    with case.raises(PlanError, "through an attention head"):
        splits(case, models.bert, {"attn.query.kernel": ["-", "-", "model"]})


def check_a_tied_weight_is_described_by_both_its_paths(case):
    case.expect(splits(case, models.Gpt2, {"lm_head": ["model", "-"]}) == {"wte": ("model", None)})


def check_a_model_is_described_without_its_memory(case):
    def huge():
        return keras.Sequential([keras.Input((1 << 20,)), layers.Dense(1 << 20, name="wide")])

    shapes = {parameter.path: parameter.shape for parameter in case.rt.backend.parameters_of(huge)}
    case.expect(shapes == {"wide.kernel": (1 << 20, 1 << 20), "wide.bias": (1 << 20,)}, str(shapes))
