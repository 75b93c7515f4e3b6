"""Gradients from an ordinary backward, against those of one process."""

import gc
import threading
import warnings

import attrs
import torch
from replicas import Pair, mlp, plain_loss, rows, small_buckets
from torch import nn
from torch.utils.checkpoint import checkpoint

import distcore as dc
from distcore.allreduce.transports import Auto


@attrs.define
class Watched(dc.AllReduceAlgorithm):
    """Counts the elements that it reduces."""

    elements: int = 0
    used: threading.Event = attrs.Factory(threading.Event)

    def all_reduce(self, peers, tensors, op, *, overwrite=False):
        results = Auto().all_reduce(peers, tensors, op, overwrite=overwrite)
        self.elements += sum(tensor.numel() for tensor in tensors)
        self.used.set()
        return results


def size_of(model):
    return sum(parameter.numel() for parameter in model.parameters())


def check_every_algorithm_and_compression(case):
    Pair(case).check()
    Pair(case, algorithm="native").check()
    Pair(case, compression="fp16").check(rtol=2e-3, atol=2e-4)
    Pair(case, algorithm="native", compression="bf16").check(rtol=2e-2, atol=2e-3)


def check_buckets_are_reduced_while_backward_runs(case):
    algorithm = Watched()
    pair = Pair(case, algorithm=algorithm)
    pair.check()
    pair.clear()
    algorithm.used.clear()
    hidden = pair.model[0](rows(case.rt.rank))
    hidden.register_hook(lambda gradient: case.expect(algorithm.used.wait(30), "nothing was reduced yet"))
    with small_buckets():
        pair.model[1:](hidden).square().mean().backward()
    pair.backward_alone()
    pair.compare()


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.unused, self.mlp = nn.Embedding(6, 4, sparse=True), nn.Linear(2, 2), mlp()

    def forward(self, x):
        return self.mlp(x + self.table(x.argmax(1)))


def check_deferred_gradients_are_those_of_the_step_before(case):
    pair = Pair(case, Tables, algorithm="xring", defer=True)
    with small_buckets():
        for step in range(3):
            pair.model.zero_grad(set_to_none=step != 2)
            with case.rt.no_sync():
                plain_loss(pair.model, case.rt.rank, 10 + step).backward()
            plain_loss(pair.model, case.rt.rank, step).backward()
            if step:
                pair.compare(f"step {step}")
            else:
                case.expect(
                    not any(p.grad.to_dense().any() for p in pair.model.parameters() if p.grad is not None)
                )
            pair.alone.zero_grad()
            pair.backward_alone(plain_loss, step)
            pair.backward_alone(plain_loss, 10 + step)
    case.rt.flush_gradients(pair.model)
    pair.compare("flushed")
    case.expect(pair.model.table.weight.grad.is_sparse)


def check_deferred_gradients_travel_after_backward_has_returned(case):
    returned = threading.Event()

    class Late(Watched):
        def all_reduce(self, *arguments, **options):
            case.expect(returned.wait(30), "backward waited for the reduction")
            return super().all_reduce(*arguments, **options)

    pair = Pair(case, algorithm=Late(), defer=True)
    pair.backward()
    returned.set()
    case.rt.flush_gradients(pair.model)
    pair.compare()


def check_a_deferred_gradient_must_be_cleared(case):
    pair = Pair(case, defer=True)
    pair.backward()
    with case.raises(dc.ArgumentError, "Clear the gradients"):
        pair.backward()


def check_a_discarded_model_may_be_collected_on_one_rank_first(case):
    discarded = Pair(case)
    with case.rt.no_sync():
        discarded.backward()
    pair = Pair(case)
    if case.rt.rank == 0:
        del discarded
        gc.collect()
    pair.check()


def check_accumulation(case):
    algorithm = Watched()
    pair = Pair(case, algorithm=algorithm)
    with small_buckets():
        with case.rt.no_sync():
            pair.backward(plain_loss, 0)
            pair.backward(plain_loss, 1)
        case.expect(algorithm.elements == 0)
        pair.backward(lambda model, rank: plain_loss(model[0], rank, 2))
        pair.compare("after no_sync")
        case.expect(algorithm.elements == size_of(pair.model))
        pair.backward(plain_loss, 3)
        pair.compare("without no_sync")
        pair.backward(lambda model, rank: plain_loss(model if rank else model[0], rank, 4))
        pair.compare("added on some ranks only")


def check_ranks_use_different_layers_in_different_orders(case):
    pair = Pair(case, lambda: nn.ModuleList(nn.Linear(4, 4) for _ in range(6)))
    for _ in range(6):
        # No rank uses the last layer.
        paths = [case.rng.integers(5, size=case.rng.integers(1, 6)) for _ in range(case.rt.world_size)]
        pair.check(
            lambda model, rank, paths=paths: plain_loss(nn.Sequential(*(model[i] for i in paths[rank])), rank)
        )
    case.expect(pair.model[5].weight.grad is None)


def check_a_rank_that_reaches_no_parameter(case):
    rt, pair = case.rt, Pair(case)
    values = pair.model(rows(0)) if rt.rank == 0 else torch.ones(5, 4, requires_grad=True)
    with small_buckets():
        rt.mean(values).backward()
    (pair.alone(rows(0)).mean() / rt.world_size).backward()
    pair.compare()


def check_frozen_and_then_unfrozen(case):
    def build():
        model = mlp()
        model[2].requires_grad_(False)
        return model

    pair = Pair(case, build)
    pair.check()
    for model in (pair.model, pair.alone):
        model[2].requires_grad_(True)
        model[0].requires_grad_(False)
    pair.check()


def check_tied_weights(case):
    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        model[2].weight = model[0].weight
        return model

    pair = Pair(case, build)
    case.expect(pair.model[2].weight is pair.model[0].weight)
    pair.check()


def check_mixed_dtypes_and_shapes(case):
    def build():
        dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64)
        return nn.ParameterList(torch.ones(shape, dtype=d) for d in dtypes for shape in ((3,), (), (0, 2)))

    def loss(model, rank):
        return sum((parameter * 6 * (rank + 1)).sum().real.double() for parameter in model)

    for algorithm in ("auto", "native"):
        Pair(case, build, algorithm=algorithm).check(loss)


def check_channels_last_and_other_strides(case):
    def loss(model, rank):
        return (model if rank else model[0])(rows(rank, shape=(2, 3, 6, 6))).square().mean()

    def build():
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 2)).to(memory_format=torch.channels_last)

    for algorithm in ("auto", "native"):
        pair = Pair(case, build, algorithm=algorithm)
        pair.check(loss)
        case.expect(pair.model[1].weight.grad.is_contiguous(memory_format=torch.channels_last))
        pair.clear()
        if case.rt.rank == 1:
            pair.model[0].weight.grad = torch.zeros(4, 3, 3, 6)[..., ::2]
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns that such a gradient is slow.
            pair.backward(loss)
        pair.compare("strides differ between ranks")


def check_sparse_embeddings(case):
    def loss(tables, rank):
        indices = torch.tensor([1, 1, rank + 2, 7][: rank + 2])
        total = (tables[0](indices) * rows(rank, shape=(len(indices), 3))).sum()
        # The second table is sparse on one rank only, the third is dense on one, and the last is unused.
        return total + (
            tables[2].weight.sum() if rank == 0 else (tables[1](indices) * tables[2](indices)).sum()
        )

    pair = Pair(case, lambda: nn.ModuleList(nn.Embedding(9, 3, sparse=True) for _ in range(4)))
    pair.check(loss)
    pair.backward(loss)
    pair.compare("accumulated")
    for tables in (pair.model, pair.alone):
        torch.optim.SparseAdam(list(tables[:2].parameters()), lr=0.1).step()
    case.close(pair.model.state_dict(), pair.alone.state_dict())


def check_activation_checkpoints(case):
    for reentrant in (False, True):

        def loss(model, rank, reentrant=reentrant):
            x = rows(rank).requires_grad_()
            for layer in [model[0], model[1], model[0], *[model[2]] * rank]:
                x = checkpoint(layer, x, use_reentrant=reentrant).tanh()
            return x.square().mean()

        Pair(case, lambda: nn.ModuleList(nn.Linear(4, 4) for _ in range(3))).check(loss)


def check_two_models(case):
    algorithm = Watched()
    first, second = Pair(case, algorithm=algorithm), Pair(case)
    size = case.rt.world_size
    with small_buckets():
        plain_loss(nn.Sequential(first.model, second.model), case.rt.rank).backward()
    (
        sum(plain_loss(nn.Sequential(first.alone, second.alone), rank) for rank in range(size)) / size
    ).backward()
    first.compare("first")
    second.compare("second")
    second.check()
    case.expect(algorithm.elements == size_of(first.model), "the idle model was reduced again")


def check_distributing_twice_reduces_once(case):
    earlier, later = Watched(), Watched()
    pair = Pair(case, algorithm=earlier)
    case.rt.distribute(pair.model, algorithm=later)
    pair.backward()
    pair.compare()
    case.expect((earlier.elements, later.elements) == (0, size_of(pair.model)))


def check_an_exception_in_backward(case):
    def explode(gradient):
        raise KeyError("in the middle")

    rt, pair = case.rt, Pair(case)
    for failing in (range(rt.world_size), [1]):
        for size in (1, 1 << 20):
            pair.check()
            pair.clear()
            hidden = pair.model[0](rows(rt.rank))
            expected = dc.CommunicationError, "failed on rank 1"
            if rt.rank in failing:
                hidden.register_hook(explode)
                expected = KeyError, "in the middle"
            with small_buckets(size), case.raises(*expected):
                pair.model[1:](hidden).sum().backward()
            pair.model.zero_grad(set_to_none=False)
            pair.alone.zero_grad()
            pair.backward()
            pair.compare("afterwards")


def check_a_gradient_penalty(case):
    def loss(model, rank):
        x = rows(rank).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return slope.square().mean()

    Pair(case).check(loss)


def check_gradients_that_share_memory(case):
    # Autograd hands all three terms the same memory, and still reads it after the first has its gradient.
    algorithm = Watched()
    pair = Pair(case, lambda: nn.ParameterList(torch.randn(20) for _ in range(3)), algorithm=algorithm)

    def loss(model, rank):
        scaled = model[0].view(5, 4) * rows(rank)
        if model is pair.model and algorithm.elements:
            algorithm.used.clear()
            scaled.register_hook(lambda gradient: case.expect(algorithm.used.wait(30)))
        return (scaled + model[1].view(5, 4) + model[2].view(5, 4)).square().mean()

    with small_buckets(1):
        for _ in range(2):  # The second pass launches buckets while it runs.
            pair.clear()
            pair.backward(loss)
            pair.compare()


def check_gradients_in_the_programs_own_buffer_stay_there(case):
    pair = Pair(case, lambda: nn.Linear(4, 4))
    flat = torch.zeros(20)
    pair.model.weight.grad, pair.model.bias.grad = flat[:16].view(4, 4), flat[16:]
    pair.backward()
    case.close(flat, torch.cat([p.grad.flatten() for p in pair.alone.parameters()]), atol=1e-6)
