"""PyTorch's models, optimizers and loaders in checkpoints, on four processes."""

import contextlib
import copy
import functools
import itertools
import random
from collections import OrderedDict

import safetensors.torch
import torch
from planned import DEVICE, FSDP, WIDE_RULES, hybrid, normal, seeded, tensor, wide
from torch import nn, optim
from torch.ao import quantization
from torch.distributed.optim import ZeroRedundancyOptimizer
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
        train(rt, first, (next(batches) for _ in range(2)))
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
    values = torch.arange(10.0, device=DEVICE).reshape(5, 2)

    def state(n):
        return {
            "nested": distribute_tensor(values * n, mesh, [Shard(0), Shard(0)]),
            "partial": DTensor.from_local(values * n, mesh, [Partial(), Partial()]),
            "complex": values * n * 1j,
            "conjugate": (values * n * 1j).conj(),
            "expanded": values if n else values.new_zeros(()).expand(5, 2),
            "tiny": (values * n).to(torch.float8_e4m3fn),
            "sparse": (values * n).to_sparse(),
            "transposed": (values * n).T.requires_grad_(),
        }

    with shared_folder(case) as path:
        save(rt, path, state(1))
        loaded = load(rt, path, state(0))
        placeheld = load(rt, path, {"complex": None, "tiny": None}, allow_extra=True)
    case.expect(all(tensor.tolist() == state(1)[name].tolist() for name, tensor in placeheld.items()))
    for name, wanted in state(1).items():
        pair = [x.full_tensor() if isinstance(x, DTensor) else x.to_dense() for x in (loaded[name], wanted)]
        case.expect(pair[0].tolist() == pair[1].tolist() and loaded[name].layout == wanted.layout, name)


def check_state_dicts_resume_as_pytorchs_own_do(case):
    rt = case.rt
    batches = [rt.shard_batch(batch) for batch in normal(8, 32)]

    def start(seed, plan):
        model = rt.distribute(seeded(wide, seed)(), plan)
        return {"model": model, "optimizer": optim.Adam(model.parameters(), 0.01)}

    for plan in None, FSDP:
        first, second = start(0, plan), start(1, plan)
        train(rt, first, batches[:2])
        with shared_folder(case) as path:
            save(rt, path, {name: part.state_dict() for name, part in first.items()})
            loaded = load(rt, path, {name: part.state_dict() for name, part in second.items()})
        for name, part in second.items():
            part.load_state_dict(loaded[name])
        case.equal(train(rt, second, batches[2:]), train(rt, first, batches[2:]))


def check_parameter_groups_match_by_their_parameters(case):
    rt = case.rt

    def start(*groups, schedule=False):
        model = nn.ParameterDict({name: torch.ones(2) for name in "abc"})
        listed = [{"params": [model[name] for name in names], "lr": rate} for names, rate in groups]
        optimizer = optim.SparseAdam(listed)
        extra = {"schedule": optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)} if schedule else {}
        return {"model": model, "optimizer": optimizer, **extra}

    def rates(state):
        return [group["lr"] for group in state["optimizer"].param_groups]

    first = start(("ab", 0.1), ("c", 0.2), schedule=True)
    for names in "abc", "bc", "c":
        first["optimizer"].zero_grad()
        for name in names:
            first["model"][name].grad = torch.ones(2).to_sparse()
        first["optimizer"].step()
    with shared_folder(case) as path:
        save(rt, path, first)
        swapped = load(rt, path, start(("c", 1), ("ba", 1)), allow_extra="schedule")
        divided = load(rt, path, start(("a", 1), ("c", 1), ("b", 1)), allow_extra="schedule")
        with case.raises(dc.CheckpointError, "param_groups.1.*saved in groups with different settings"):
            load(rt, path, start(("a", 1), ("bc", 1)), allow_extra="schedule")
        with case.raises(dc.CheckpointError, "'schedule' goes by the order of the groups"):
            load(rt, path, start(("c", 1), ("ab", 1), schedule=True))
    case.expect(rates(swapped) == [0.2, 0.1] and rates(divided) == [0.1, 0.2, 0.1])
    case.expect([swapped["optimizer"].state[swapped["model"][name]]["step"] for name in "abc"] == [1, 2, 3])


class Wrapping(optim.Optimizer):
    """Like SAM and Lookahead, it keeps its moments in another optimizer, and a count in its state dict."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.base, self.count = optim.Adam(self.param_groups), 0

    def step(self):
        self.count += 1
        for _ in range(self.count):
            self.base.step()

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state):
        self.count = state.pop("count")
        super().load_state_dict(state)


def check_optimizers_that_wrap_another_keep_its_state(case):
    rt = case.rt
    batches = [rt.shard_batch(batch) for batch in normal(8, 32)]
    zero = functools.partial(ZeroRedundancyOptimizer, optimizer_class=optim.Adam)

    def start(seed, kind, plan=None):
        model = rt.distribute(seeded(wide, seed)(), plan)
        return {"model": model, "optimizer": kind(model.parameters(), lr=0.01 + seed)}

    for saver, *loaders in [
        (zero, (zero,), (optim.Adam, FSDP)),
        (optim.Adam, (zero,)),
        (Wrapping, (Wrapping,)),
    ]:
        train(rt, first := start(0, saver), batches[:2])
        dc.check_replicas(rt, first)
        with shared_folder(case) as path:
            save(rt, path, first)
            expected = train(rt, first, batches[2:])
            for loader in loaders:
                second = load(rt, path, start(1, *loader))
                case.close(train(rt, second, batches[2:]), expected, rtol=1e-4, atol=1e-5)


def check_buffers_take_their_size_from_the_checkpoint(case):
    rt = case.rt

    def start():
        observers = [
            quantization.PerChannelMinMaxObserver(),
            quantization.default_per_channel_weight_fake_quant(),
        ]
        return {"model": nn.Sequential(nn.Linear(3, 3), *observers), "last": Tied()}

    first, second, refusing = start(), start(), start()
    first["model"](torch.arange(6.0).reshape(2, 3))
    first["last"].note, refusing["last"].set_extra_state = 1, lambda note: note and {}[note]
    before = copy.deepcopy(refusing["model"].state_dict())
    with shared_folder(case) as path:
        save(rt, path, first)
        load(rt, path, second)
        with case.raises(KeyError):
            load(rt, path, refusing)
    case.equal(second["model"].state_dict(), first["model"].state_dict())
    case.equal(refusing["model"].state_dict(), before)


class OwnOrder:
    """A sampler with a generator of which distcore knows nothing."""

    def __init__(self, seed):
        self.rng = random.Random(seed)

    def __iter__(self):
        return iter(self.rng.sample(range(52), 52))


def check_a_loader_resumes_with_another_batch_size(case):
    rt = case.rt

    def feed(size, seed=0, **options):
        options = options or {"sampler": OwnOrder(seed)}
        return rt.shard_batches(DataLoader(range(52), size, **options))

    def examples(batches):
        return [each for batch in batches for each in rt.gather(batch).tolist()]

    for options in {}, {"shuffle": True}, {"shuffle": True, "drop_last": True}:
        list(first := feed(8, **options))
        next(batches := iter(first))
        with shared_folder(case) as path:
            save(rt, path, first)
            rest = examples(batches)
            for size in 4, 20:
                found = examples(load(rt, path, feed(size, **options)))
                case.expect(
                    found[: len(rest)] == rest and len(found) == 44 - 44 % size * ("drop_last" in options)
                )
            with case.raises(dc.CheckpointError, "does not begin as it did"):
                list(load(rt, path, feed(8, seed=1)))


def check_a_loader_and_another_source_resume_from_each_other(case):
    rt = case.rt
    rows = torch.arange(16.0)
    sources = [DataLoader(rows, 4), list(rows.view(4, 4))]
    others = [list(rows.flip(0).view(4, 4)), DataLoader(rows.flip(0), 4)]
    for source, same, other in zip(sources, sources[::-1], others, strict=True):
        next(batches := iter(first := rt.shard_batches(source)))
        with shared_folder(case) as path:
            save(rt, path, first)
            del batches
            resumed = load(rt, path, rt.shard_batches(same))
            case.equal(list(resumed), list(rows.view(4, 4))[1:])
            with case.raises(dc.CheckpointError, "does not begin as it did"):
                list(load(rt, path, rt.shard_batches(other)))


def check_a_save_keeps_the_gradients_that_no_step_has_used(case):
    rt = case.rt
    batches = normal(8, 32) + normal(12, 32)

    def start(plan, kind):
        model = seeded(wide, 0)() if plan == "alone" else rt.distribute(seeded(wide, 0)(), plan)
        return {"model": model, "optimizer": kind(model.parameters(), lr=0.1, momentum=0.9)}

    def run(state, steps, shard=rt.shard_batch):
        for step in steps:
            if step % 2 == 0:
                state["optimizer"].zero_grad(set_to_none=step < 3)
            with contextlib.nullcontext() if step % 2 else rt.no_sync():
                state["model"](shard(batches[step])).square().mean().backward()
            if step % 2:
                state["optimizer"].step()
        return rt.gather(state["model"].state_dict())

    def zero(parameters, **settings):
        return ZeroRedundancyOptimizer(parameters, optim.SGD, **settings)

    expected = run(start("alone", optim.SGD), range(6), torch.clone)
    for plan, kind in (None, optim.SGD), (None, zero), (FSDP, optim.SGD), (hybrid(WIDE_RULES), optim.SGD):
        first = start(plan, kind)
        with shared_folder(case) as path:
            for begin, stop in itertools.pairwise((0, 1, 2, 5)):
                run(first, range(begin, stop))
                save(rt, path / str(stop), first)
                case.expect(any("pending_grad" in key for key in read(path / str(stop))) == (stop != 2))
            case.close(uninterrupted := run(first, [5]), expected, atol=1e-5)
            case.equal(run(load(rt, path / "5", start(plan, kind)), [5]), uninterrupted)
            case.close(run(load(rt, path / "1", start(None, optim.SGD)), range(1, 6)), expected, atol=1e-5)
            run(first, [0])
            load(rt, path / "2", first)
            case.expect(all(each.grad is None for each in first["model"].parameters()))


def check_pending_gradients_that_are_sparse_or_on_one_rank(case):
    rt = case.rt

    def start():
        model = rt.distribute(nn.ModuleList([nn.Embedding(9, 2, sparse=True), nn.Linear(1, 1)]))
        return {"model": model, "optimizer": optim.SGD(model.parameters(), 0.1)}

    (table, layer), _ = (state := start()).values()
    with rt.no_sync(), rt.per_rank():
        (table(rt.tensor([rt.rank])).sum() + (layer.bias.sum() if rt.rank == 1 else 0)).backward()
    with shared_folder(case) as path, dc.checkpoint.Manager(rt, path) as manager:
        manager.save(1, state)
        table, layer = (state := manager.restore(start())[1])["model"]
        case.expect(table.weight.grad.is_sparse and layer.weight.grad is None)
        case.equal(table.weight.grad.to_dense()[:, 0], (torch.arange(9) < 4) / 4)
        case.equal(layer.bias.grad, torch.tensor([0.25]))
        state["optimizer"].step()
        manager.finish(1, state)
        case.equal(read(path)["model.1.bias"], layer.bias)


def check_an_optimizer_may_hold_loose_parameters(case):
    rt = case.rt

    def run(plan):
        model = seeded(wide, 0)().to(DEVICE)
        centre = nn.Parameter(normal(5)[0].to(DEVICE) + (0 if plan == "alone" else rt.rank))
        optimizer = optim.SGD([*model.parameters(), centre], 0.1, 0.9)
        if plan != "alone":
            rt.distribute(model, plan, optimizer=optimizer)
        for batch in normal(8, 32):
            outputs = model(batch.to(DEVICE) if plan == "alone" else rt.shard_batch(batch))
            optimizer.zero_grad()
            ((outputs - centre).square().mean() + centre.norm()).backward()
            optimizer.step()
        return rt.gather(model.state_dict()), centre.detach()

    for plan in None, FSDP, hybrid(WIDE_RULES):
        case.close(run(plan), run("alone"), atol=1e-5)
    optimizer = optim.SGD((model := wide()).parameters())
    model[0] = copy.deepcopy(model[0])
    with case.raises(dc.ArgumentError, "2 of the optimizer's .* are not in the model"):
        rt.distribute(model, optimizer=optimizer)
