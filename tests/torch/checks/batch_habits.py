"""Programs written for one rank's rows: collectives, sums over ranks, saving, printing and compiling."""

import io
import itertools
import json
import logging
import random
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import yaml
from batch_models import BATCHES, CHANGES, entropy, network, plans
from one_device import randn, same_training
from torch import nn
from torch.nn import functional as F

import distcore as dc
from distcore.allreduce import Peers
from distcore_torch.rows import row_wise, writes

X, LABELS = BATCHES[0]


def own(rt, tensor):
    return tensor.chunk(rt.world_size)[rt.rank]


def check_collectives_take_this_ranks_rows(case):
    rt = case.rt
    rt.distribute(network())
    x = rt.shard_batch(X)
    case.equal([rt.all_gather(x), rt.gather(x), x.numpy()], [X] * 3)
    case.equal([rt.local(x), rt.to_numpy(x), *rt.local_shards(x)], [own(rt, X)] * 3)
    case.close(rt.all_reduce(x), sum(X.chunk(rt.world_size)), atol=1e-6)
    parts = [torch.empty_like(own(rt, X)) for _ in range(rt.world_size)]
    dist.all_gather(parts, x)
    case.equal(torch.cat(parts), X)
    with case.raises(dc.ArgumentError, "sharded already"):
        rt.shard_batch(x)


def check_a_contrastive_loss_written_with_all_gather(case):
    rt = case.rt

    def loss_of(model, batch):
        left, right = model(batch[0]), model(batch[0].flip(1))
        if type(left) is torch.Tensor:
            return F.cross_entropy(left @ right.T, torch.arange(12))
        targets = own(rt, torch.arange(12))
        return rt.mean(F.cross_entropy(left @ rt.all_gather(right).T, targets, reduction="none"))

    same_training(case, network(), loss_of, BATCHES)


def check_a_sum_over_ranks_of_a_whole_batchs_value_is_refused(case):
    rt = case.rt
    model = rt.distribute(network())
    x, labels = rt.shard_batch((X, LABELS))
    hits, loss = (model(x).argmax(1) == labels).sum(), entropy(model, (x, labels))
    running = torch.zeros(())
    running += loss.detach()
    values = [hits, running, 0 + hits.item(), 0.0 + loss.item() * len(x), x.size(0), {"n": rt.mean(x).item()}]
    for value in values:
        for add_up in (rt.all_reduce, lambda value: rt.start_all_reduce(value).wait()):
            with case.raises(dc.ArgumentError, "whole batch already"):
                add_up(value)
    with case.raises(dc.ArgumentError, "whole batch already"):
        dist.all_reduce(hits)
    with case.raises(dc.ArgumentError, "whole batch already"):
        dc.BatchAllReduce(rt)([[running]])
    wanted = entropy(network(), (X, LABELS)).item()
    case.close([rt.all_reduce(loss.item(), "mean"), rt.all_reduce(loss, "max")], [wanted] * 2)
    metrics = rt.metrics()
    metrics.update({"whole": loss, "rows": x})
    case.equal(metrics.counts(), {"whole": 1.0, "rows": float(X.numel())})


def check_numbers_of_the_whole_batch_are_recognized_in_an_ordinary_tensor(case):
    rt = case.rt
    x = rt.shard_batch(X)
    running = torch.zeros(2)
    for _ in range(2):
        running[0] += x.sum().item()
    packed = [(x > 0).sum().item(), x.size(0)]
    for tensor in (running, torch.tensor(packed), torch.tensor([float(x.std())])):
        for add_up in (rt.all_reduce, dist.all_reduce):
            with case.raises(dc.ArgumentError, "whole batch already"):
                add_up(tensor.clone())
    size = rt.world_size
    case.equal(rt.all_reduce(torch.tensor([1, 0])), torch.tensor([size, 0]))
    case.equal(rt.all_reduce(torch.tensor(packed[0] * (rt.rank == 0))), torch.tensor(packed[0]))


def check_counts_and_running_sums_are_recognized(case):
    rt = case.rt
    count = loss = 0
    for rows in (12, 12, 6):
        x = rt.shard_batch(X[:rows])
        loss += float(x.std()) * len(x)
        count += len(x)
    for value in (count, loss, torch.tensor([count]), x.mean().numpy()):
        with case.raises(dc.ArgumentError, "whole batch already"):
            rt.all_reduce(value)
    with case.raises(dc.ArgumentError, "whole batch already"):
        dist.all_reduce(torch.tensor(x.shape[0] * x.shape[1]), async_op=True)


def check_totals_of_arrays_and_a_reduce_are_recognized(case):
    rt = case.rt
    listed, hits, loss = [], 0, 0.0
    for rows in (12, 12, 6):
        x = rt.shard_batch(X[:rows])
        listed += x.argmax(1).tolist()
        hits += int((x > 0).numpy().sum())
        loss += x.std().item()
    for value in (len(listed), hits):
        with case.raises(dc.ArgumentError, "whole batch already"):
            rt.all_reduce(value)
    with case.raises(dc.ArgumentError, "whole batch already"):
        dist.reduce(torch.tensor(loss), 0)
    dist.reduce(mine := torch.tensor(0.3 + rt.rank), dst=0)
    if rt.rank == 0:
        case.close(mine, sum(0.3 + rank for rank in range(rt.world_size)))


def check_the_whole_batchs_results_are_not_gathered_again(case):
    rt, x = case.rt, case.rt.shard_batch(X)
    found = [None] * rt.world_size
    dist.all_gather_object(found, rt.local(x).argmax(1).tolist())
    case.equal(list(itertools.chain(*found)), X.argmax(1).tolist())
    gathers = [
        lambda: dist.all_gather_object(found, x.argmax(1).tolist()),
        lambda: dist.all_gather([torch.zeros(()) for _ in found], x.mean()),
        lambda: rt.all_gather(x.mean()),
    ]
    for gather in gathers:
        with case.raises(dc.ArgumentError, "whole batch already"):
            gather()


def check_gathering_into_tensors_made_like_the_batch(case):
    x = case.rt.shard_batch(X)
    pieces = [torch.zeros_like(x) for _ in range(case.rt.world_size)]
    dist.all_gather(pieces, x)
    case.equal(torch.cat(pieces), X)
    pieces[case.rt.rank] = x
    case.equal(torch.cat(pieces), X)
    with case.raises(dc.ArgumentError, "sized from a sharded batch"):
        dist.all_gather_into_tensor(torch.empty(x.size(0) * case.rt.world_size, 32), x)


def check_views_and_arrays_share_a_batchs_values(case):
    def program(x):
        first, column = x[0], x[:, 0]
        x += 1
        seen = [first.clone(), column[3].item(), x - first]
        x.detach().numpy()[2:9] = 0
        first *= 2
        return [*seen, x.sum(), x.clone()]

    case.close(program(case.rt.shard_batch(X.clone())), program(X.clone()), atol=1e-4)


def check_every_array_follows_its_batch_and_writes_to_it(case):
    def program(shard, distribute):
        data = torch.cat([X] * 70)
        batches = [shard(rows) for rows in data.split(12)]
        arrays = [x.numpy() for x in batches]
        x, array, twin = batches[0], arrays[0], batches[0].numpy()
        array[1:8] = -3
        seen = [twin.copy(), x.sum()]
        x[:, :4] += 1
        x[0].mul_(2)
        seen.append(array.copy())
        distribute(model := nn.Sequential(nn.Hardtanh(inplace=True)))
        for _ in range(2):  # The second call gets ordinary tensors.
            x *= 3
            model(x)
            seen.append(array.copy())
        arrays[1] = None
        batches[1][11].numpy()[:] = 5
        kept = [batches[2].numpy()] * (case.rt.rank == 0)
        arrays[2] = None
        batches[2].neg_()
        return [*seen, batches[1].sum(), arrays[3], *kept]

    case.close(program(case.rt.shard_batch, case.rt.distribute), program(lambda x: x, id), atol=1e-4)
    x = case.rt.shard_batch(X.clone())
    x.numpy()[:] = 1
    case.equal(case.rt.all_gather(x), torch.ones_like(X))


def check_an_array_of_one_row_follows_its_batch(case):
    def program(x, holder):
        first, last = x[0], x[11]
        arrays = [first.numpy(), last.numpy()] if holder else []
        x.clamp_(-0.5, 0.5)
        seen = [array.copy() for array in arrays]
        for _ in range(2):  # The second call gets ordinary tensors.
            x *= 8
            clip(x)
            seen += [array.copy() for array in arrays]
        return [*seen, x.sum(), first.clone()]

    clip = case.rt.distribute(nn.Sequential(nn.Hardtanh(inplace=True), nn.Linear(32, 1)))
    for holder in (True, case.rt.rank == 0, case.rt.rank == 1):
        case.close(program(case.rt.shard_batch(X), holder), program(X.clone(), holder), atol=1e-4)


def check_changing_a_batch_leaves_its_source_alone(case):
    source = X.clone()
    x = case.rt.shard_batch(source)
    x.mul_(2)
    x.numpy()[:] *= 2
    case.equal([case.rt.gather(x), source], [4 * X, X])


class Projecting(nn.Module):
    def __init__(self, matrix):
        super().__init__()
        self.layer, self.matrix = nn.Linear(32, 32), matrix

    def forward(self, x):
        return self.layer(x) @ self.matrix


def check_a_tensor_that_differs_between_ranks_is_refused(case):
    rt = case.rt
    model = rt.distribute(Projecting(matrix := randn(32, 12 // rt.world_size, seed=rt.rank)))
    x, order = rt.shard_batch(X), torch.arange(32).roll(rt.rank)
    uses = [
        lambda: model(x),
        lambda: x @ matrix,
        lambda: F.linear(x, matrix.T),
        lambda: x @ F.normalize(matrix),
        lambda: x[:, order],
        lambda: x * randn(12, 1, seed=rt.rank),
        lambda: torch.kron(x, matrix),
    ]
    for use in uses:
        with case.raises(dc.ArgumentError, "differs between the ranks.*rt.broadcast"):
            use()
    same = rt.broadcast(matrix)
    with case.raises(dc.ArgumentError, "differs between the ranks"):
        for step in range(4):
            case.close(x @ same, X @ same, atol=1e-5)
            if step == 2:
                same += rt.rank
    weights = randn(12, 1)
    case.close(x * own(rt, weights), X * weights)
    with rt.per_rank():
        case.close(x @ matrix, own(rt, X) @ matrix, atol=1e-5)


def check_a_tensor_that_differs_is_refused_when_it_meets_only_a_mean(case):
    rt, matrix = case.rt, randn(32, 3, seed=case.rt.rank)
    model, x = rt.distribute(nn.Linear(32, 32)), rt.shard_batch(X)
    mean, head = model(x).mean(0), nn.Parameter(matrix.clone())
    if rt.rank == 0:
        case.expect((mean @ randn(32, 3)).shape == (3,))
    (mean @ rt.broadcast(matrix)).sum().backward()
    uses = [
        lambda mean: (mean @ matrix).sum().backward(),
        lambda mean: (mean @ head).sum().backward(),
        lambda mean: torch.cat([mean, matrix[:, 0]]).norm().backward(),
        lambda mean: (mean * (mean.detach() + matrix[:, 0]).exp()).sum().backward(),
        lambda mean: (x * (mean.detach() + matrix[:, 0])).sum(),
    ]
    for use in uses:
        rt.local(x)
        with case.raises(dc.ArgumentError, "differs between the ranks"):
            use(model(x).mean(0))
    mean = model(x).mean(0)
    with rt.per_rank():
        loss = (mean @ matrix).sum()
    loss.backward()


class Shifted(nn.Linear):
    def forward(self, x, shift):
        return super().forward(x + shift + self.offset)


def check_one_element_that_differs_in_a_late_step_is_refused(case):
    rt, table = case.rt, randn(1 << 13, 32)

    def noise(step, shape):
        values = torch.full(shape, float(step))
        values.view(-1)[-2] += 0.1 * rt.rank * (step == 5)
        return values

    def through_data(model, x, step):
        kept.data.copy_(noise(step, (32,)))
        return model(x * kept, 0).mean()

    def attribute(model, x, step):
        if step == 5:
            model.offset += noise(step, (32,))
        return model(x, 0).mean()

    losses = [
        lambda model, x, step: (model(x, 0) @ (table + noise(step, table.shape)).T).mean(),
        lambda model, x, step: model(x, noise(step, (32,))).mean(),
        lambda model, x, step: rt.local(model(x, 0) * noise(step, (32,))).mean(),
        through_data,
        attribute,
    ]
    for plan in plans(rt)[:2]:
        for loss_of in losses:
            model, kept, steps = Shifted(32, 32), torch.ones(32), 0
            model.offset = torch.zeros(32)
            model, optimizer = rt.distribute(model, plan, optimizer=torch.optim.SGD(model.parameters()))
            with case.raises(dc.ArgumentError, r"batch_habits.py:\d+, but differs between the ranks"):
                for step in range(6):
                    loss_of(model, rt.shard_batch(X), step).backward()
                    optimizer.step()
                    steps += 1
            case.expect(steps == 5, f"{steps} steps with loss {losses.index(loss_of)}")


def layouts(rt):
    return None, dc.Plan(fsdp="data"), dc.Plan({"model": rt.world_size}, {"0": {"out": "model"}})


def all_split():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 48, bias=False))


def check_a_float_that_differs_between_ranks_is_refused(case):
    rt = case.rt
    losses = [
        lambda x, weight: model(weight * x + (1 - weight) * x.flip(0)).mean(),
        lambda x, weight: entropy(model, (x, rt.shard_batch(LABELS))) * np.float32(weight),
        lambda x, weight: model(x / (x.abs().mean() + weight).sqrt()).mean(),
        lambda x, weight: shifted(x, weight).mean(),
    ]
    for plan in layouts(rt):
        model, shifted = rt.distribute(all_split(), plan), nn.Sequential(Shifted(32, 48))
        shifted[0].offset = 0
        shifted = rt.distribute(shifted, plan)[0]
        for loss_of in losses:
            x = rt.shard_batch(X)
            loss = loss_of(x, 0.3 + 1e-9 * rt.rank)
            if rt.rank == 0:
                case.expect((x * 0.5).shape == X.shape and (loss * 100.0).ndim == 0)
            case.close(loss / (1.0 + rt.rank) * (1 + rt.rank), loss)
            with rt.per_rank():
                x * float(rt.rank)
            loss.backward()
            with case.raises(dc.ArgumentError, r"number .* batch_habits.py:\d+ differs between the ranks"):
                loss_of(x, np.float64(0.3 + rt.rank)).backward()


def check_a_scheduler_that_steps_on_one_rank_is_refused(case):
    rt = case.rt
    for plan, whole in [*((plan, True) for plan in layouts(rt)), (layouts(rt)[1], False)]:
        model, steps = rt.distribute(all_split(), plan), 0
        optimizer, lone = torch.optim.SGD(model.parameters(), 0.1), torch.optim.SGD([torch.ones(1)])
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        with case.raises(dc.DriftError, "learning rate.*0.08 and 0.1"):
            for steps in range(5):
                model(rt.shard_batch(X) if whole else own(rt, X)).mean().backward()
                optimizer.step()
                if rt.rank == 0:
                    lone.step()
                    if steps > 1:
                        scheduler.step()
        case.expect(steps == (3 if plan else 4), f"{steps} steps under {plan}")
    model = rt.distribute(all_split())
    optimizer = torch.optim.SGD(model.parameters())
    with case.raises(dc.DriftError, "learning rate"):
        optimizer.param_groups[0]["lr"] = torch.tensor(0.1 + rt.rank)
        optimizer.step()
        model(rt.shard_batch(X)).mean()


def check_a_write_through_numpy_or_data_is_found_at_the_next_use(case):
    rt = case.rt
    for write in (torch.Tensor.numpy, lambda tensor: tensor.data):
        for rows in (8, 1 << 12):
            table = randn(rows, 32)
            for step in range(3):
                write(table)[7, 3] = step
                case.close((rt.shard_batch(X) @ table.T).mean(), (X @ table.T).mean(), atol=1e-5)
            write(table)[7, 3] = rt.rank
            with case.raises(dc.ArgumentError, "differs between the ranks"):
                (rt.shard_batch(X) @ table.T).mean()
        model = Shifted(32, 32)
        model.register_buffer("offset", torch.zeros(32))
        model = rt.distribute(model)
        for _ in range(3):
            model(rt.shard_batch(X), 0).mean()
        write(model.offset)[3] = rt.rank
        with case.raises(dc.ArgumentError, "differs between the ranks"):
            model(rt.shard_batch(X), 0).mean()


class Addressing(nn.Linear):
    """Asks for the right to write to its buffer in both passes, as a compiled kernel does."""

    def forward(self, x):
        self.addresses.add(self.offset.data_ptr())
        y = super().forward(x + self.offset)
        if type(y) is torch.Tensor:
            y.register_hook(lambda gradient: self.addresses.add(self.offset.data_ptr()))
        return y


def check_a_write_through_data_on_a_device_is_found_without_reading_it_in_each_step(case):
    rt = case.rt

    def step():
        model(rt.shard_batch(X)).mean().backward()

    changes = [
        lambda value: model.offset.data.fill_(value),
        lambda value: setattr(model.offset, "data", torch.full((32,), value)),
    ]
    for change in changes:
        with (
            mock.patch.object(writes, "is_on_host", return_value=False),
            mock.patch.object(writes, "_digest", wraps=writes._digest) as read,
        ):
            model = Addressing(32, 32)
            model.register_buffer("offset", torch.zeros(32))
            model.addresses = set()
            rt.distribute(model)
            for _ in range(2):
                step()
            read.reset_mock()
            for _ in range(3):
                step()
            case.expect(not read.called and len(model.addresses) == 1, str(model.addresses))
            if rt.rank == 0:
                model.offset.data_ptr()
            step()
            change(1.0)
            step()
            step()
            change(2.0 + rt.rank)
            with case.raises(dc.ArgumentError, "differs between the ranks"):
                step()


class Rolling(nn.Linear):
    def __init__(self, seed):
        super().__init__(32, 32)
        self.generator = random.Random(seed)

    def forward(self, x):
        for _ in range(self.generator.choice([1, 2, 3, 4])):
            x = x.tanh()
        return super().forward(x)


def check_an_integer_that_differs_between_ranks_is_refused(case):
    rt = case.rt

    def loss_of(x):
        return model(x).square().mean()

    losses = [
        lambda x, n: loss_of(x.roll(n, 1)),
        lambda x, n: loss_of(torch.cat([x, x], 1)[:, n : n + 32]),
        lambda x, n: loss_of(torch.rot90(x.view(12, 4, 8), np.int32(n), (1, 2)).flatten(1)),
        lambda x, n: loss_of(x * (10**6 + n) * 1e-6),
        lambda x, n: loss_of(x) * n,
        lambda x, n: shifted(x, shift=n).mean(),
    ]
    for plan in layouts(rt):
        model, shifted = rt.distribute(all_split(), plan), nn.Sequential(Shifted(32, 48))
        shifted[0].offset = 0
        shifted = rt.distribute(shifted, plan)[0]
        for use in losses:
            x = rt.shard_batch(X)
            if rt.rank == 0:
                case.expect(x[:, :3].shape == (12, 3))
            with rt.per_rank():
                x.roll(rt.rank, 1)
            use(x.to("cpu", non_blocking=rt.rank == 0), 3).backward()
            with case.raises(dc.ArgumentError, r"(number|gradient) .*batch_habits.py:\d+ differs between"):
                use(x, 3 + rt.rank).backward()
    rt.distribute(all_split())
    x = rt.shard_batch(X)
    with case.raises(dc.ArgumentError, "differs between the ranks: 3 and 4"):
        for n in [3 + rt.rank] * (2 if rt.rank == 0 else 1):  # Rank 0 also runs the line for its log.
            y = x.roll(n, 1)
        y.mean()


def check_a_branch_or_a_loop_that_differs_between_ranks_is_refused(case):
    rt = case.rt

    def repeated(function, x, times):
        for _ in range(times):
            x = function(x)
        return x

    def erased(x, times):
        x = x.clone()
        repeated(torch.Tensor.neg_, x, times)
        return x

    losses = [
        lambda x, n: model(repeated(denoiser, x, n)).mean(),
        lambda x, n: rt.mean(model(x.flip(1) if n == 1 else x)),
        lambda x, n: model(erased(x, n)).max(),
        lambda x, n: repeated(torch.sin, model(x).mean(), n),
        lambda x, n: rt.distribute(Rolling(1 if n == 1 else 0), plan)(x).mean(),
    ]
    denoiser = rt.distribute(nn.Linear(32, 32).requires_grad_(False).eval())
    for plan in plans(rt)[:2]:
        model = rt.distribute(nn.Sequential(nn.Linear(32, 32), nn.Tanh()), plan)
        if rt.rank == 0 and plan is None:  # This rank then runs the model on whole batches.
            model[0].register_forward_hook(lambda module, inputs, output: None)
        for loss_of in losses:
            for _ in range(2):
                x = rt.shard_batch(X)
                if rt.rank == 0:
                    repeated(torch.sin, x, 2)
                loss_of(x.detach() if rt.rank else x, 1).backward()
            with case.raises(dc.ArgumentError, r"different operations to a batch before .*batch_habits.py"):
                loss_of(x, 1 + rt.rank).backward()
    with case.raises(dc.ArgumentError, "different operations"):
        rt.gather(repeated(torch.sin, x, rt.rank))


def check_a_choice_of_a_batch_or_a_field_that_differs_between_ranks_is_refused(case):
    rt = case.rt
    rt.distribute(network())
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, -X), 12)
    for choices in ([rt.shard_batch(x) for x, _ in BATCHES], *rt.shard_batches(loader)):
        case.close(choices[0].mean(), X.mean(), atol=1e-6)
        with case.raises(dc.ArgumentError, "different operations"):
            choices[rt.rank > 0].mean()


class Switched(nn.Module):
    """Treats each row alone, and returns its second argument as it is."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)
        self.squashes, self.scale, self.shift = False, 0.5, 1

    def forward(self, x, other, way=None, logs=False):
        h = self.second(x) if way == "layer" else self.first(other if way == "input" else x)
        if logs:
            self.log = len(h.detach().abs().shape)
        h = h.tanh() if self.squashes or way is True else h
        return (h * self.scale).roll(self.shift, -1).view(-1, x.size(1), 32).contiguous(), other


class AroundSwitched(nn.Module):
    def __init__(self, mixes):
        super().__init__()
        self.inner, self.mixes = Switched(), mixes

    def forward(self, x, **options):
        h, other = self.inner(x, x.sin(), **options)
        return (h - h.mean(0) if self.mixes else h) + other


def check_a_branch_in_a_model_that_differs_between_ranks_is_refused(case):
    rt = case.rt

    def step(length, **options):
        x = rt.shard_batch(X[:, None].repeat(1, length, 1))
        model(x, **options).square().mean().backward()

    operations, numbers = "different operations to a batch", r"number .*batch_habits.py:\d+ differs"
    changes = [
        *((operations, {}, way) for way in (True, "layer", "input")),
        (operations, {"squashes": True}, None),
        (numbers, {"scale": 0.25}, None),
        (numbers, {"shift": 2}, None),
    ]
    for plan, mixes in itertools.product(plans(rt)[:2], (False, True)):
        for problem, attributes, way in changes:
            model = rt.distribute(AroundSwitched(mixes), plan)
            for length in (2, 5, 3):
                step(length, way=way)
                step(length)
            step(4, logs=rt.rank == 0)  # Only this rank watches the call, and the flag changes no result.
            if rt.rank == 0:
                vars(model.inner).update(attributes)
            with case.raises(dc.ArgumentError, problem):
                step(3, way=None if rt.rank else way)
    model = rt.distribute(AroundSwitched(False))
    if rt.rank == 0:
        model.inner.first.register_forward_hook(lambda module, inputs, output: output.abs().ndim and None)
    for length in (2, 5, 3):
        step(length)
    row_wise(model)
    with case.raises(dc.ArgumentError, "differs between the ranks: [01] and [01]"):
        step(3, way=rt.rank == 0)


def check_a_term_of_the_loss_that_differs_between_ranks_is_refused(case):
    rt = case.rt

    def penalty(model):
        return model[0].weight.square().sum()

    def noise(value):
        return torch.full((48, 32), value)

    terms = [
        lambda model, value: value * penalty(model),
        lambda model, value: torch.tensor(value) * penalty(model),
        lambda model, value: (model[0].weight * value).square().sum(),
        lambda model, value: (model[0].weight + noise(value)).square().sum(),
    ]
    for plan, term in itertools.product(layouts(rt), terms):

        def loss_of(model, x, value=0.5, term=term):
            return rt.mean(model(x) * randn(12, 48)) + term(model, value)

        note = f"term {terms.index(term)} under {plan}"
        model = same_training(case, all_split(), loss_of, [X] * 5, plan, note)
        with case.raises(dc.ArgumentError, r"batch_habits.py:\d+.* differs between the ranks"):
            loss_of(model, rt.shard_batch(X), 0.5 + rt.rank).backward()
    model = same_training(case, all_split(), lambda model, x: model(x).mean(), [X] * 5)
    with case.raises(dc.ArgumentError, "only some have it"):
        loss = model(rt.shard_batch(X)).mean()
        (loss + penalty(model) if rt.rank == 0 else loss).backward()


def check_a_term_of_a_ranks_own_rows_is_averaged(case):
    rt = case.rt

    def in_scope(model, x):
        with rt.per_rank():
            return model(x)

    ways = [
        lambda model, x: rt.local(model(x)),
        lambda model, x: model(own(rt, X)),
        lambda model, x: rt.local(x) @ model[0].weight.T,
        in_scope,
    ]
    for way in ways:

        def loss_of(model, x, way=way):
            rows = model(x) if type(x) is torch.Tensor else way(model, x)
            return model(x).sin().mean() + rows.square().mean()

        alone, model = all_split(), rt.distribute(all_split())
        for _ in range(6):
            loss_of(alone, X).backward()
            loss_of(model, rt.shard_batch(X)).backward()
        for loss in [loss_of(model, rt.shard_batch(X)) for _ in range(6)]:
            loss.backward()
        case.close(model[0].weight.grad / 2, alone[0].weight.grad, atol=1e-5)


def check_ranks_that_split_a_model_must_give_it_the_same_values(case):
    rt, plan = case.rt, layouts(case.rt)[2]

    def with_offset(x, value):
        model[0].offset = torch.full((32,), value)
        return run(x).mean()

    def run(x, shift=0):
        return model[0](x, shift)

    losses = {
        "number|gradient": lambda x, value: (run(x) * value).square().mean(),
        "gradient": lambda x, value: F.mse_loss(run(x), torch.full((len(x), 48), value)),
        "gradient for": lambda x, value: (run(x).tanh() if value > 1 else run(x)).sum(),
        "input": lambda x, value: run(x + torch.full((len(x), 32), value)).mean(),
        "number": lambda x, value: run(x, int(value)).mean(),
        "activation": with_offset,
    }
    for batch in (rt.shard_batch, lambda x: x, lambda x: x.repeat(200, 1)):
        for problem, loss_of in losses.items():
            model = nn.Sequential(Shifted(32, 48))
            model[0].offset = 0
            model = rt.distribute(model, plan)
            for _ in range(2):
                loss_of(batch(X), 1.0).backward()
            with case.raises(
                dc.ArgumentError, f"({problem}).*batch_habits.py:\\d+ differs between the ranks"
            ):
                loss_of(batch(X), 1.0 + rt.rank).backward()
    with torch.no_grad(), case.raises(dc.ArgumentError, "input.*differs between the ranks"):
        run(X + rt.rank)
    with torch.no_grad(), case.raises(dc.ArgumentError, "input.*differs between the ranks"):
        model.bfloat16()[0].offset = 0
        run((X.repeat(200, 1) + rt.rank / 4).bfloat16())


def check_a_steady_step_compares_tensors_in_no_exchange_of_their_own(case):
    case.rt.distribute(network())
    kept, changing, counts = randn(32, 32), torch.zeros(32), []
    for step in range(5):
        x, fresh = case.rt.shard_batch(X), torch.full((32,), float(step))
        changing += 1
        with mock.patch.object(Peers, "poll", autospec=True, side_effect=Peers.poll) as poll:
            y = ((x @ kept.T + fresh) * fresh - changing).mean(0)
        counts.append(poll.call_count)
        case.close(y, ((X @ kept.T + fresh) * fresh - changing).mean(0), atol=1e-4)
    case.expect(counts[0] > 0 and not any(counts[1:]), str(counts))
    for _ in range(2):  # Processors of different kinds may round differently.
        case.close((x @ (kept * (1 + 1e-7 * case.rt.rank))).sum(), (X @ kept).sum(), atol=1e-3)


def check_per_rank_code_on_purpose(case):
    rt = case.rt
    model, alone = rt.distribute(network(CHANGES["statistics"])), network(CHANGES["statistics"])
    batch = rt.shard_batch((X, LABELS))
    losses = [
        entropy(alone, pair) for pair in zip(X.chunk(rt.world_size), LABELS.chunk(rt.world_size), strict=True)
    ]
    with rt.per_rank():
        case.equal([len(batch[0]), len(rt.shard_batch(X))], [12 // rt.world_size] * 2)
        inside = entropy(model, batch)
        case.close(rt.all_reduce(inside.item()), sum(losses).item())
    case.close([inside, entropy(model, rt.local(batch))], [losses[rt.rank]] * 2)
    inside.backward()
    (sum(losses) / len(losses)).backward()
    case.close(model[0].up.weight.grad, alone[0].up.weight.grad, atol=1e-6)


def check_results_are_saved_and_printed_as_plain_values(case):
    x = case.rt.shard_batch(X)
    mean, file = x.mean(), io.BytesIO()
    torch.save({"loss": mean.item(), "history": [(x.size(0), mean)], "rows": x}, file)
    file.seek(0)
    loaded = torch.load(file)
    case.close(loaded, {"loss": X.mean().item(), "history": [(12, X.mean())], "rows": X})
    case.expect([type(loaded["loss"]), *map(type, loaded["history"][0])] == [float, int, torch.Tensor])
    numbers = [mean.item(), x.size(0)]
    case.expect(yaml.safe_load(yaml.safe_dump(numbers)) == json.loads(json.dumps(numbers)) == numbers)
    if case.rt.rank == 0:  # None of this communicates.
        case.expect((f"{mean:.3f}", repr(mean)) == (f"{X.mean():.3f}", repr(X.mean())), repr(mean))
        case.expect("(12, 32)" in f"{x}")


def check_a_large_gather_is_logged_once(case):
    x = case.rt.shard_batch(randn(12, 1 << 17))
    with mock.patch.object(logging.getLogger("distcore"), "handle") as handle:
        x.numpy(), x[:, :100].cumsum(0)
        for _ in range(2):
            x.cumsum(0)
    messages = [call.args[0].getMessage() for call in handle.call_args_list]
    case.expect(len(messages) == (case.rt.rank == 0), str(messages))
    case.expect(all("batch_habits.py:" in text and "6.0 MiB" in text for text in messages), str(messages))


def check_what_would_lose_a_gradient_or_overrun_memory_is_refused(case):
    x = case.rt.shard_batch(X)
    case.close(torch.vmap(torch.sum)(x), X.sum(1), atol=1e-6)
    with case.raises(dc.UnsupportedError, "lose its gradient"):
        torch.vmap(torch.sum)(x.requires_grad_())
    with case.raises(dc.UnsupportedError, "row_wise"):
        x.data_ptr()


def check_distributed_data_parallel_on_a_sharded_batch(case):
    model, alone = nn.parallel.DistributedDataParallel(network()), network()
    for batch in BATCHES:
        F.cross_entropy(model(case.rt.shard_batch(batch[0])), batch[1], reduction="sum").backward()
        F.cross_entropy(alone(batch[0]), batch[1], reduction="sum").backward()
    case.close([p.grad for p in model.parameters()], [p.grad for p in alone.parameters()], atol=1e-5)


def check_compiled_models_and_steps(case):
    graphs = []

    def backend(graph, inputs):
        graphs.append(str(graph.graph).count("_nn.linear]"))
        return graph

    def build(name):
        return nn.Sequential(
            nn.Sequential(nn.Linear(32, 8), nn.Linear(8, 32)), Changing(name), nn.Linear(32, 4)
        )

    class Changing(nn.Module):
        def __init__(self, name):
            super().__init__()
            self.mixes = name is not None

        def forward(self, x):
            return x - x.mean(0) if self.mixes else x

    for name in ("statistics", None):
        for way in ("model", "step"):
            torch.compiler.reset()
            graphs.clear()

            def loss_of(model, batch, way=way):
                if type(batch[0]) is torch.Tensor:
                    return entropy(model, batch)
                if way == "step":
                    return torch.compile(entropy, backend=backend, fullgraph=True)(model, batch)
                return entropy(torch.compile(model, backend=backend, fullgraph=True), batch)

            same_training(case, build(name), loss_of, BATCHES, note=f"{name}, {way}")
            case.expect(graphs == [2 if name else 3], f"{name}, {way}: layers in each graph: {graphs}")
