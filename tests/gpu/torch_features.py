"""What programs use only on a GPU, or what takes other kernels there, against one GPU without distcore."""

import contextlib
import copy
import tempfile
from pathlib import Path

import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import distcore as dc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OUT, IN = {"out": "model"}, {"in": "model"}
LLAMA = {"*.[qkv]_proj": OUT, "*.o_proj": IN, "*.gate_proj": OUT, "*.up_proj": OUT, "*.down_proj": IN}


def plans(rules=None):
    return [dc.Plan(), dc.Plan(fsdp="data"), *([dc.Plan({"model": -1}, rules)] if rules else [])]


def llama():
    sizes = {"vocab_size": 99, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=4))


def text(step):
    """The rows of the first rank have fewer real tokens."""
    tokens = torch.randint(99, (4, 32), generator=torch.Generator().manual_seed(step))
    mask = torch.arange(32) < torch.tensor([[5], [9], [32], [30]])
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}


def rows(*shape):
    return lambda step: {"x": torch.randn(shape, generator=torch.Generator().manual_seed(step))}


def own_loss(model, batch):
    return model(**batch).loss


def squares(model, batch):
    return (model(batch["x"]) - 1).square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)


def plain_step(loss_of, scope=contextlib.nullcontext):
    def step(model, optimizer, batch):
        optimizer.zero_grad()
        with scope():
            loss = loss_of(model, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    return step


def trains_alike(case, plans, build, batch_of, make_step, make_optimizer=sgd, rtol=1e-4, steps=4):
    """Compare each step's loss, and how far the steps have moved the state."""
    rt = case.rt
    torch.manual_seed(0)
    start = build().to(DEVICE)
    before = flat(rt, start)

    def train(model, place):
        optimizer, step = make_optimizer(model), make_step()
        losses = [step(model, optimizer, place(batch_of(number))) for number in range(steps)]
        return torch.tensor(losses), flat(rt, model) - before

    losses, moves = train(copy.deepcopy(start), lambda batch: {k: v.to(DEVICE) for k, v in batch.items()})
    for plan in plans:
        found_losses, found_moves = train(rt.distribute(copy.deepcopy(start), plan), rt.shard_batch)
        case.close(found_losses, losses, f"the losses under {plan}", rtol=rtol)
        error = float((found_moves - moves).norm() / moves.norm())
        case.expect(error <= 10 * rtol, f"Under {plan}, the state differs by {error:.1e} of its move.")


def flat(rt, model):
    arrays = rt.gather(dict(model.state_dict())).values()
    return torch.cat([torch.from_numpy(array.astype("float64")).flatten() for array in arrays])


def check_a_model_that_is_on_the_gpu_already(case):
    trains_alike(case, plans(LLAMA), llama, text, lambda: plain_step(own_loss), steps=6)


def check_fused_and_capturable_optimizers(case):
    for options in ({"fused": True}, {"capturable": DEVICE == "cuda"}):

        def adam(model, options=options):
            return torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-4, **options)

        trains_alike(case, plans(LLAMA), llama, text, lambda: plain_step(own_loss), adam)


def check_autocast_to_bfloat16(case):
    def step():
        return plain_step(own_loss, lambda: torch.autocast(DEVICE, torch.bfloat16))

    trains_alike(case, plans(LLAMA), llama, text, step, rtol=4e-3)


def check_a_gradient_scaler_skips_the_same_steps_on_all_ranks(case):
    def make_step():
        scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**40, backoff_factor=2.0**-15)

        def step(model, optimizer, batch):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.float16):
                loss = own_loss(model, batch)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            return [loss.item(), scaler.get_scale()]

        return step

    for fused in (False, True):

        def optimizer(model, fused=fused):
            return torch.optim.SGD(model.parameters(), 0.05, fused=fused)

        trains_alike(case, plans(LLAMA), llama, text, make_step, optimizer, rtol=1e-3)


def check_activation_checkpoints(case):
    for reentrant in (False, True):

        def recomputing(reentrant=reentrant):
            model = llama()
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            return model

        trains_alike(case, plans(LLAMA), recomputing, text, lambda: plain_step(own_loss))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(32, 64, 2, batch_first=True), nn.Linear(64, 3)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return self.head(self.lstm(x)[0])


def check_the_recurrent_layers_of_cudnn(case):
    trains_alike(case, plans({"head": IN}), Recurrent, rows(4, 7, 32), lambda: plain_step(squares))


def check_convolutions_with_channels_last_and_batch_norm(case):
    def network():
        layers = nn.Conv2d(3, 32, 3, bias=False), nn.BatchNorm2d(32), nn.Tanh(), nn.Conv2d(32, 16, 3)
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    trains_alike(case, plans({"0": OUT, "3": IN}), network, rows(4, 3, 9, 9), lambda: plain_step(squares))


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(32, 4)
        self.register_buffer("scale", torch.ones(32))

    def forward(self, x):
        return super().forward(x * self.scale)


def check_a_buffer_that_one_rank_changes_through_data(case):
    model, step = case.rt.distribute(Scaled()), plain_step(squares)
    optimizer = sgd(model)
    for number in range(4):
        step(model, optimizer, case.rt.shard_batch(rows(4, 32)(number)))
    model.scale.data.add_(case.rt.rank)
    with case.raises(dc.ArgumentError, "differs between the ranks"):
        step(model, optimizer, case.rt.shard_batch(rows(4, 32)(4)))


def check_compiled_blocks(case):
    def network():
        return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8))

    def step():
        return plain_step(torch.compile(squares))

    trains_alike(case, [dc.Plan()], network, rows(4, 32), step)


def check_a_program_that_moves_its_own_batches(case):
    def loss_of(model, batch):
        scores = model(batch["x"].to(DEVICE, non_blocking=True))
        labels = batch["x"][:, :5].cpu().argmax(1).to(DEVICE)
        return functional.cross_entropy(scores, labels, torch.arange(1.0, 6.0).to(DEVICE)).cpu()

    trains_alike(case, plans(), lambda: nn.Linear(512, 5), rows(4, 512), lambda: plain_step(loss_of))


def check_the_default_device(case):
    def batch_of(step):
        return {"x": torch.randn(4, 512, generator=torch.Generator(DEVICE).manual_seed(step))}

    with torch.device(DEVICE):
        trains_alike(case, plans(), lambda: nn.Linear(512, 5), batch_of, lambda: plain_step(squares))


def check_a_loader_with_workers_and_pinned_memory(case):
    data = TensorDataset(torch.arange(48.0).view(16, 3))
    feed = case.rt.shard_batches(DataLoader(data, 4, num_workers=2, pin_memory=DEVICE == "cuda"))
    batches = [x for (x,) in feed]
    case.expect({x.device.type for x in batches} == {DEVICE})
    case.equal([x.sum(0) for x in batches], [x.sum(0) for (x,) in DataLoader(data, 4)])


def check_a_resumed_run_repeats_its_dropout(case):
    rt = case.rt

    def run(plan, steps, load=None, save=None):
        torch.manual_seed(steps[0])
        model = rt.distribute(nn.Sequential(nn.Linear(32, 64), nn.Dropout(), nn.Linear(64, 32)), plan)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        state = {"model": model, "optimizer": optimizer, "random": dc.checkpoint.GlobalGenerators()}
        if load:
            dc.checkpoint.load(rt, load, like=state)
        for number in steps:
            batch = rt.shard_batch(rows(4, 32)(number))
            plain_step(squares)(model, optimizer, {"x": batch["x"] * torch.rand((), device=DEVICE)})
            if save and number == 1:
                pending = dc.checkpoint.save_async(rt, save, state)
        if save:
            pending.wait()
        return flat(rt, model)

    with tempfile.TemporaryDirectory() as folder:
        name = rt.broadcast(rt.tensor(list(folder.encode())))
        path = Path(bytes(name.tolist()).decode(), "saved")
        for plan in plans({"0": OUT, "2": IN}):
            whole = run(plan, range(4), save=path)
            case.equal(run(plan, range(2, 4), load=path), whole, str(plan))
        rt.barrier()
