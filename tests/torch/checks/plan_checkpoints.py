"""PyTorch's models, optimizers and loaders in checkpoints, on four processes."""

from collections import OrderedDict

import safetensors.torch
import torch
from planned import FSDP, WIDE_RULES, hybrid, normal, seeded, tensor, wide
from torch import nn, optim
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.utils.data import DataLoader

import distcore as dc
from distcore.checkpoint import load, read, save
from distcore.testing.checks.checkpoints import shared_folder


def train(rt, state, batches):
    for batch in batches:
        state["optimizer"].zero_grad()
        rt.mean(state["model"](batch).square()).backward()
        state["optimizer"].step()
        if "schedule" in state:
            state["schedule"].step()
    return rt.gather(state["model"].state_dict())


class Noisy:
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return index / 32 + torch.rand(32)


def check_a_resumed_run_has_the_same_bits(case):
    rt = case.rt

    def start(seed, plan):
        model = seeded(lambda: nn.Sequential(wide(), nn.BatchNorm1d(5), nn.Dropout()), seed)()
        model = rt.distribute(model, plan)
        optimizer = optim.AdamW([{"params": model[0].parameters()}, {"params": model[1].parameters()}], 0.01)
        return {
            "model": model,
            "optimizer": optimizer,
            "schedule": optim.lr_scheduler.MultiStepLR(optimizer, [1, 3]),
            "input": rt.shard_batches(DataLoader(Noisy(), 8, shuffle=True)),
            "random": dc.checkpoint.GlobalGenerators(),
        }

    for plan in None, hybrid({"0.0": {"out": "model"}, "0.2": {"in": "model"}}):
        first = start(0, plan)
        batches = iter(first["input"])
        train(rt, first, [next(batches), next(batches)])
        with shared_folder(case) as path:
            save(rt, path, first)
            train(rt, first, batches)
            expected = train(rt, first, first["input"])
            second = load(rt, path, start(1, plan))
        train(rt, second, second["input"])
        case.equal(train(rt, second, second["input"]), expected)


def check_a_loader_with_its_own_generator_resumes(case):
    def feed():
        generator = torch.Generator().manual_seed(0)
        return case.rt.shard_batches(DataLoader(range(12), 4, shuffle=True, generator=generator))

    first = feed()
    list(first)
    with shared_folder(case) as path:
        save(case.rt, path / "between", first)
        next(batches := iter(first))
        save(case.rt, path / "within", first)
        expected = [*batches, *first]
        between, within = (load(case.rt, path / name, feed()) for name in ("between", "within"))
    case.equal([*between, *between][1:], expected)
    case.equal([*within, *within], expected)


def check_any_optimizer_resumes_under_another_plan(case):
    rt = case.rt
    kinds = [
        lambda p: optim.SGD(p, 0.1, 0.9, nesterov=True),
        lambda p: optim.Adam(p, torch.tensor(0.01), amsgrad=True),
        lambda p: optim.RMSprop(p, 0.001, centered=True, momentum=0.5),
        optim.Adagrad,
        optim.NAdam,
    ]
    for kind, plans in [*((k, (FSDP, tensor(WIDE_RULES))) for k in kinds), (optim.Adafactor, (None, None))]:
        with shared_folder(case) as path:
            results = []
            for seed, plan in enumerate(plans):
                model = rt.distribute(seeded(wide, seed)(), plan)
                state = {"model": model, "optimizer": kind(model.parameters())}
                batches = [rt.shard_batch(batch) for batch in normal(8, 32)]
                if seed:
                    load(rt, path, state)
                else:
                    train(rt, state, batches[:2])
                    save(rt, path, state)
                results.append(train(rt, state, batches[2:]))
        case.close(*results, type(state["optimizer"]).__name__, rtol=1e-4, atol=1e-5)


def check_an_optimizer_of_another_kind_or_age(case):
    rt = case.rt
    model = rt.distribute(seeded(wide)())
    adam = optim.Adam(model.parameters(), 0.5)
    with shared_folder(case) as path:
        save(rt, path / "new", {"model": model, "optimizer": adam})
        train(rt, {"model": model, "optimizer": adam}, [rt.shard_batch(normal(8, 32)[0])])
        save(rt, path / "used", {"model": model, "optimizer": adam})
        with case.raises(dc.CheckpointError, r"6 missing.*momentum_buffer.model.0.weight.*12 extra.*exp_avg"):
            load(rt, path / "used", {"model": model, "optimizer": optim.SGD(model.parameters(), 1, 0.9)})
        expected = [adam.state[p]["exp_avg"].clone() for p in model.parameters()]
        decayed, alone = optim.AdamW([*model.parameters()][::-1], 0.25), optim.Adam(model.parameters())
        load(rt, path / "used", {"model": model, "optimizer": decayed})
        load(rt, path / "used", {"optimizer": alone}, allow_extra="model")
        load(rt, path / "new", {"model": model, "optimizer": adam})
    for optimizer, rate in (decayed, 0.25), (alone, 0.5):
        case.equal([optimizer.state[p]["exp_avg"] for p in model.parameters()], expected)
        case.expect(optimizer.param_groups[0]["lr"] == rate and optimizer.state[model[0].bias]["step"] == 1)
    case.expect(not adam.state)


def check_a_changed_model_keeps_the_rest_of_its_optimizer(case):
    rt = case.rt

    def start(**layers):
        model = rt.distribute(nn.Sequential(OrderedDict(layers)), FSDP)
        return {"model": model, "optimizer": optim.Adam(model.parameters())}

    old, new = (
        start(a=nn.Linear(32, 33), b=nn.Linear(33, 2)),
        start(body=nn.Linear(32, 33), head=nn.Linear(33, 3)),
    )
    train(rt, old, [rt.shard_batch(normal(8, 32)[0])])
    with shared_folder(case) as path:
        save(rt, path / "adam", old)
        load(
            rt, path / "adam", new, rename={"model.a": "model.body", "model.b": None}, allow_missing="*.head"
        )
        save(rt, path / "sgd", old | {"optimizer": optim.SGD(old["model"].parameters())})
        with case.raises(dc.CheckpointError, "8 missing.*exp_avg"):
            load(rt, path / "sgd", old)
    case.equal(
        new["optimizer"].state[new["model"].body.weight], old["optimizer"].state[old["model"].a.weight]
    )
    case.expect(len(new["optimizer"].state) == 2)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(67, 16), nn.Linear(16, 67, bias=False)
        self.head.weight = self.embed.weight
        buffer = torch.randn(6, 4)
        self.register_buffer("top", buffer[:3])
        self.register_buffer("corner", buffer[3:, ::2])
        self.note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def check_ties_and_slices_survive(case):
    rt = case.rt
    first, second = (
        rt.distribute(seeded(Tied)(), FSDP),
        rt.distribute(seeded(Tied, 1)(), tensor({"head": {"in": "model"}})),
    )
    first.note = {"seen": torch.arange(3)}
    with shared_folder(case) as path:
        save(rt, path, first)
        load(rt, path, second)
        case.equal(read(path)["head.weight"], first.embed.weight)
    case.expect(second.head.weight is second.embed.weight)
    case.equal(second.state_dict(), first.state_dict())


def check_a_safetensors_file_loads_into_a_sharded_model(case):
    rt = case.rt
    weights = {"embed.weight": torch.arange(67 * 16).reshape(67, 16).bfloat16()}
    model = rt.distribute(seeded(Tied)(), FSDP)
    with shared_folder(case) as path:
        if rt.rank == 0:
            safetensors.torch.save_file(weights, path / "model.safetensors", {"format": "pt"})
        rt.barrier()
        load(rt, path, model, allow_missing=["top", "corner"])
        (file,) = dc.checkpoint.export_model(rt, path / "out", model, dtype="bfloat16")
        case.equal(safetensors.torch.load_file(file)["embed.weight"], weights["embed.weight"])
    case.equal(model.head.weight, weights["embed.weight"].float())


def check_unusual_tensors(case):
    rt = case.rt
    mesh = rt.to_native(rt.mesh(a=2, b=2))
    values = torch.arange(10.0).reshape(5, 2)

    def state(n):
        return {
            "nested": distribute_tensor(values * n, mesh, [Shard(0), Shard(0)]),
            "partial": DTensor.from_local(values * n, mesh, [Partial(), Partial()]),
            "complex": values * n * 1j,
            "conjugate": (values * n * 1j).conj(),
            "expanded": values if n else torch.zeros(()).expand(5, 2),
            "tiny": (values * n).to(torch.float8_e4m3fn),
            "sparse": (values * n).to_sparse(),
            "transposed": (values * n).T.requires_grad_(),
        }

    with shared_folder(case) as path:
        save(rt, path, state(1))
        loaded = load(rt, path, state(0))
    for name, wanted in state(1).items():
        pair = [x.full_tensor() if isinstance(x, DTensor) else x.to_dense() for x in (loaded[name], wanted)]
        case.expect(pair[0].tolist() == pair[1].tolist() and loaded[name].layout == wanted.layout, name)
