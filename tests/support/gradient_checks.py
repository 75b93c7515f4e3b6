"""Gradients through collectives between processes, against the same formulas on all ranks' inputs at once."""

import distcore as dc


def differentiator(rt):
    """Return a function that differentiates a scalar function."""
    if rt.backend.name == "torch":
        import torch

        def gradient(function, *inputs):
            inputs = [x if x.requires_grad else x.clone().requires_grad_() for x in inputs]
            return list(torch.autograd.grad(function(*inputs), inputs, create_graph=True))

        return gradient
    import tensorflow as tf

    def gradient(function, *inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            loss = function(*inputs)
        return tape.gradient(loss, list(inputs), unconnected_gradients="zero")

    return gradient


def compare(case, name, inputs, collective, formula, second_order=False):
    """`formula` gives every rank's result from every rank's input, without communicating."""
    rt, ops, gradient = case.rt, case.rt.backend.ops, differentiator(case.rt)

    def loss(result, rank):
        return ops.sum(result * result * (rank + 1) + result)

    def alone(*every):
        return sum(loss(result, rank) for rank, result in enumerate(formula(list(every))))

    def together(x):
        return loss(collective(x), rt.rank)

    def penalty(function):
        return lambda *xs: sum(ops.sum(g * g) for g in gradient(function, *xs))

    for order in (lambda function: function, penalty)[: 1 + second_order]:
        expected = gradient(order(alone), *map(rt.tensor, inputs))[rt.rank]
        for run in case.modes(lambda x, order=order: gradient(order(together), x)[0]):
            case.close(run(case.mine(inputs)), expected, name, atol=1e-4)


def part(case, tensor, rank, dim):
    size = -(-tensor.shape[dim] // case.rt.world_size)
    return tensor[(*[slice(None)] * dim, slice(rank * size, (rank + 1) * size))]


def check_gradients_of_all_reduce(case):
    rt, ops, size = case.rt, case.rt.backend.ops, case.rt.world_size
    inputs = case.per_rank([2, 3])
    inputs[:, 0, 0] = 9  # A tie.

    def best(xs):
        return [ops.extreme(ops.concat([x[None] for x in xs]), "max")] * size

    def weighted(xs):
        return [sum(x * x[0, 0] for x in xs) / sum(x[0, 0] for x in xs)] * size

    def total(xs):
        return [sum(xs)] * size

    reducer = dc.BatchAllReduce(rt)
    compare(case, "sum", inputs, rt.all_reduce, total, second_order=True)
    compare(case, "in place", inputs, lambda x: rt.all_reduce(x * 1, inplace=True), total)
    compare(case, "started", inputs, lambda x: rt.start_all_reduce(x).wait(), total)
    compare(case, "batch", inputs, lambda x: reducer([[x]])[0][0], total)
    compare(case, "nest", inputs, lambda x: rt.all_reduce({"a": x * 2, "b": x, "n": 1})["b"], total)
    compare(case, "mean", inputs, lambda x: rt.all_reduce(x, "mean", algorithm="xring") * size, total)
    compare(case, "max", inputs, lambda x: rt.all_reduce(x, "max"), best)
    compare(case, "weighted", inputs, lambda x: rt.all_reduce(x, weight=x[0, 0]), weighted)
    compare(
        case,
        "scattered max",
        inputs,
        lambda x: rt.reduce_scatter(x, "max", dim=1),
        lambda xs: [part(case, best(xs)[0], rank, 1) for rank in range(size)],
    )


def check_gradients_of_collectives_that_move_values(case):
    rt, ops, size = case.rt, case.rt.backend.ops, case.rt.world_size
    inputs, ranks = case.per_rank([2, 5]), range(size)
    compare(case, "broadcast", inputs, lambda x: rt.broadcast(x, 1), lambda xs: [xs[1] + 0 * sum(xs)] * size)
    compare(
        case,
        "gather of unequal sizes",
        [case.random([2, 3 * rank]) for rank in ranks],
        lambda x: rt.all_gather(x, dim=-1),
        lambda xs: [ops.concat(xs, 1)] * size,
        second_order=True,
    )
    compare(
        case,
        "gather of scalars",
        case.per_rank([]),
        lambda x: rt.all_gather(x, algorithm="native"),
        lambda xs: [ops.concat([x[None] for x in xs])] * size,
    )
    compare(
        case,
        "reduce_scatter",
        inputs,
        lambda x: rt.reduce_scatter(x, "mean", dim=1),
        lambda xs: [part(case, sum(xs) / size, rank, 1) for rank in ranks],
    )
    for dim, joined in ((1, 0), (1, 1), (0, 1)):
        compare(
            case,
            f"all_to_all from {dim} to {joined}",
            inputs,
            lambda x, dim=dim, joined=joined: rt.all_to_all(x, dim=dim, concat_dim=joined),
            lambda xs, d=dim, j=joined: [
                ops.concat([part(case, x, rank, d) for x in xs], j) for rank in ranks
            ],
        )
    compare(
        case,
        "permute",
        inputs,
        lambda x: rt.permute(x, [(rank, rank + 1) for rank in ranks[:-1]]),
        lambda xs: [0 * xs[-1], *xs[:-1]],
    )


def check_a_gradient_that_cannot_be_had_is_an_error(case):
    rt, ops, gradient = case.rt, case.rt.backend.ops, differentiator(case.rt)
    x, reducer = case.mine(case.per_rank([3])), dc.BatchAllReduce(rt, defer=True)
    with case.raises(dc.UnsupportedError, "Use rt.all_reduce"):
        gradient(lambda x: ops.sum(reducer([[x]])[0][0]), x)
    with case.raises(dc.MismatchError, "the gradient of all_gather"):
        gradient(lambda x: ops.sum([x, rt.all_gather(x)][rt.rank > 0]), x)
        rt.barrier()
