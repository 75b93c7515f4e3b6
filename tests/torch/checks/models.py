"""What distribute and value_and_grad do with modules, nests and optimizers."""

import copy
import gc
import io
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from replicas import Pair, mlp, plain_loss, rows
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import distcore as dc
from distcore.errors import MismatchError, UnsupportedError
from distcore_torch.ddp import register_comm_hook


def check_the_module_takes_the_state_of_rank_0(case):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        model.register_buffer("mask", torch.rand(5) < 0.5)
        model.register_buffer("expanded", torch.rand(3).expand(2, 3))
        model(rows(seed))
        return model

    model = build(case.rt.rank)
    case.expect(case.rt.distribute(model) is model)
    case.expect(list(model.state_dict()) == list(build(0).state_dict()))
    case.equal(model.state_dict(), build(0).state_dict())


def check_an_optimizer_resumed_on_rank_0_alone(case):
    def build(steps):
        torch.manual_seed(steps)
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 / (1 + steps), amsgrad=True)
        for step in range(steps):
            plain_loss(model, 0, step).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model, optimizer

    rt = case.rt
    alone, reference = build(2)
    model, optimizer = build(2 if rt.rank == 0 else 0)
    model, optimizer = rt.distribute(model, optimizer=optimizer)
    for step in range(3):
        batch = rows(0, step, (6, 4))
        rt.mean(model(rt.shard_batch(batch)).square()).backward()
        alone(batch).square().mean().backward()
        for each in (optimizer, reference):
            each.step()
            each.zero_grad()
    case.close(model.state_dict(), alone.state_dict(), atol=1e-6)


def check_what_distribute_refuses(case):
    rt = case.rt
    with case.raises(dc.ArgumentError, "6 of the optimizer's 6 parameters are not in the model"):
        rt.distribute(mlp(), optimizer=torch.optim.SGD(mlp().parameters()))
    with case.raises(dc.ArgumentError, "the optimizer is a str"):
        rt.distribute(mlp(), optimizer="adam")
    with case.raises(dc.ArgumentError, "a function with no tensors"):
        rt.distribute(mlp)
    with case.raises(dc.ArgumentError, "weight has no values yet"):
        rt.distribute(nn.LazyLinear(3))
    with case.raises(dc.ArgumentError, "DistributedDataParallel already reduces"):
        rt.distribute(DistributedDataParallel(mlp()))
    with case.raises(
        MismatchError, r"\n +0 .*weight'\]: float32\[2, 2\].*\n +1 .*weight'\]: float32\[3, 2\]"
    ):
        rt.distribute(nn.Linear(2, 2 + rt.rank))


def check_copies_are_ordinary_models(case):
    pair = Pair(case)
    with warnings.catch_warnings(action="error"):
        torch.save(pair.model, saved := io.BytesIO())
    case.expect(b"distcore" not in saved.getvalue())
    twin = copy.deepcopy(pair.model)
    for model in (twin, pair.alone):
        plain_loss(model, case.rt.rank).backward()
    case.equal([p.grad for p in twin.parameters()], [p.grad for p in pair.alone.parameters()])
    pair.check()


def check_a_dropped_model_is_freed(case):
    kept, dropped = Pair(case), Pair(case)
    dropped.check()
    weight = weakref.ref(dropped.model[0].weight)
    if case.rt.rank == 0:
        del dropped
        gc.collect()
        case.expect(weight() is None)
    kept.check()
    Pair(case).check()


def check_a_nest_is_a_model(case):
    rt = case.rt
    given = {"w": torch.full((4,), 1.0 + rt.rank), "more": [np.float32([rt.rank]), torch.tensor([rt.rank])]}
    model, _ = rt.distribute(given, optimizer=torch.optim.SGD([given["w"]]))
    case.equal(model, {"w": np.ones(4, np.float32), "more": [np.float32([0]), np.int64([0])]})
    case.expect(model["w"] is given["w"] and model["more"][0].is_leaf and model["more"][0].requires_grad)
    (model["w"].sum() * rt.rank).backward()
    case.close(model["w"].grad, np.full(4, (rt.world_size - 1) / 2))


def check_value_and_grad_of_a_module(case):
    def loss(model, step):
        value = plain_loss(model, rt.rank, step)
        return value, {"loss": value, "number": float(rt.rank), "rank": rt.rank, "rows": rows(rt.rank)}

    rt, pair = case.rt, Pair(case)
    for model in (pair.model, copy.deepcopy(pair.alone)):
        pair.model = model
        for step in range(2):
            (value, aux), gradients = rt.value_and_grad(loss, has_aux=True)(model, step)
            pair.alone.zero_grad()
            pair.backward_alone(plain_loss, step)
            pair.compare()
            case.expect(list(gradients) == [name for name, _ in model.named_parameters()])
            case.expect(all(gradients[name] is p.grad for name, p in model.named_parameters()))
            mean = np.mean([plain_loss(pair.alone, rank, step).item() for rank in range(rt.world_size)])
            case.close([value, aux["loss"], aux["number"]], [mean, mean, (rt.world_size - 1) / 2])
            case.equal([aux["rank"], aux["rows"]], [rt.rank, rows(rt.rank)])
            case.expect(not value.requires_grad)


def check_value_and_grad_of_a_nest(case):
    def loss(model):
        return model["w"].square().sum() if rt.rank == 0 else torch.tensor(0.0)

    rt = case.rt
    model = {"w": torch.tensor([3.0, 6.0]), "unused": torch.ones(2), "count": torch.tensor(3)}
    for prepare in (dict, rt.distribute):
        value, gradients = rt.value_and_grad(loss)(prepare(model))
        case.close([value, gradients["w"]], [45 / rt.world_size, np.array([6, 12]) / rt.world_size])
        case.expect(gradients["unused"] is None and gradients["count"] is None)
    with case.raises(dc.ArgumentError, r"shape \(2,\)"):
        rt.value_and_grad(lambda model: model["w"])(model)
    with case.raises(dc.ArgumentError, "has_aux=True"):
        rt.value_and_grad(lambda model: (loss(model), 1))(model)


def check_compiled_models(case):
    def loss(model, x):
        return rt.mean(model(x).square())

    rt, pair = case.rt, Pair(case)
    plain = pair.model
    pair.model = torch.compile(plain, backend="aot_eager")
    pair.check()
    pair.model = rt.distribute(torch.compile(copy.deepcopy(pair.alone), backend="aot_eager"))
    pair.check()
    pair.model = plain
    pair.clear()
    torch.compile(loss, backend="aot_eager", fullgraph=True)(plain, rows(rt.rank)).backward()
    pair.backward_alone()
    pair.compare("rt.mean in the graph")
    plain.zero_grad()
    with warnings.catch_warnings(action="error", category=UserWarning):
        torch.compile(lambda x: loss(plain, x).backward(), backend="aot_eager")(rows(rt.rank))
    pair.compare("backward in the compiled function")
    plain.zero_grad()

    def unsynced(x):
        with rt.no_sync():
            return loss(plain, x)

    torch.compile(unsynced, backend="eager")(rows(rt.rank)).backward()
    pair.compare("no_sync in the compiled function")
    torch.compile(torch.optim.SGD(plain.parameters(), 0.1).step, backend="eager")()
    torch.optim.SGD(pair.alone.parameters(), 0.1).step()
    case.close(list(plain.parameters()), list(pair.alone.parameters()), atol=1e-6)
    norm = torch.compile(lambda p: (p.data * p.grad).sum(), backend="eager", fullgraph=True)
    case.close(norm(plain[0].bias), (plain[0].bias * plain[0].bias.grad).sum())


def check_a_refused_thread_disturbs_nothing(case):
    rt, pair = case.rt, Pair(case)
    pair.check()
    loader = rt.shard_batches(DataLoader(range(12), batch_size=6))
    next(begun := iter(loader))

    def unsynced():
        with rt.no_sync():
            case.expect(False, "the scope was entered")

    with ThreadPoolExecutor(1) as pool:
        for call, text in [
            ((rt.value_and_grad(plain_loss), pair.model, rows(rt.rank)), "Training works only"),
            ((torch.compile(unsynced, backend="eager"),), "no_sync works only"),
            ((rt.no_sync()(int),), "no_sync works only"),
            ((list, loader), r"pass iter\(loader\)"),
            ((next, begun), r"pass iter\(loader\)"),
        ]:
            with case.raises(UnsupportedError, text):
                pool.submit(*call).result()
    pair.compare("after the refusals")
    case.expect(len(list(begun)) == 1 and len(list(loader)) == 2)


def check_the_hook_for_distributed_data_parallel(case):
    for options, tolerances in (({}, {}), ({"compression": "fp16"}, {"rtol": 2e-3, "atol": 2e-4})):
        pair = Pair(case)
        pair.model = DistributedDataParallel(copy.deepcopy(pair.alone), bucket_cap_mb=1e-4)
        register_comm_hook(case.rt, pair.model, **options)
        pair.check(**tolerances)
    pair = Pair(case, lambda: nn.Embedding(9, 3, sparse=True))
    pair.model = DistributedDataParallel(copy.deepcopy(pair.alone))
    register_comm_hook(case.rt, pair.model, algorithm="native")
    pair.check(lambda table, rank: table(torch.tensor([1, 1, rank])).square().sum())
    with case.raises(dc.ArgumentError, "the model is a Sequential"):
        register_comm_hook(case.rt, mlp())
