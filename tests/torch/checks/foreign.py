"""PyTorch's own files into models under plans, and sharded parameters into those files."""

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from planned import FSDP, Alone, Under, every_plan, seeded, train, wide
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import distcore as dc
from distcore.checkpoint import load, read
from distcore.checkpoint.store.local import LocalFolder
from distcore.testing.checks.checkpoints import shared_folder


def state_of(model):
    return dict(model.state_dict())


def files_of(case, path, state):
    """Write a state in each way, the distributed one cut by rows and by columns."""
    mesh = case.rt.to_native(case.rt.mesh(all=-1))
    cut = {
        key: distribute_tensor(x, mesh, [Shard(n % x.ndim)]) for n, (key, x) in enumerate(state.items(), 1)
    }
    dcp.save({"app": cut, "epoch": 3}, checkpoint_id=path / "distributed")
    if case.rt.rank == 0:
        torch.save({"app": state, "epoch": 3}, path / "new.pt")
        torch.save({"app": state, "epoch": 3}, path / "old.pth", _use_new_zipfile_serialization=False)
    case.rt.barrier()
    return [path / name for name in ("distributed", "new.pt", "old.pth")]


def check_pytorchs_files_load_under_every_plan(case):
    expected = state_of(seeded(wide)())
    with shared_folder(case) as path:
        for file in files_of(case, path, expected):
            for plan in every_plan(case):
                state = {"app": case.rt.distribute(seeded(wide, 1)(), plan), "epoch": 0}
                load(case.rt, file, state)
                case.equal(state_of(state["app"]), expected, f"{file.name} under {plan}")
                case.expect(state["epoch"] == 3)


def check_a_rank_reads_about_its_share(case):
    state, counted, original = {"weight": torch.ones(2048, 1024)}, [], LocalFolder.read_into
    model = case.rt.distribute(nn.Linear(1024, 2048, bias=False), FSDP)

    def counting(self, name, offset, buffer):
        counted.append(len(buffer))
        original(self, name, offset, buffer)

    with shared_folder(case) as path:
        torch.save(state, path / f"{case.rt.rank}.pt")
        dcp.save(state, checkpoint_id=path / "distributed")
        LocalFolder.read_into = counting
        try:
            for name in "0.pt", "distributed":
                counted.clear()
                load(case.rt, path / name, model)
                # Each rank reads its share, and one of them compares the whole with its checksum.
                shares = [n / state["weight"].nbytes for n in case.rt.backend.job.exchange(sum(counted))]
                case.expect(min(shares) >= 1 / len(shares) and 2 <= sum(shares) <= 2.05, f"{name}: {shares}")
        finally:
            LocalFolder.read_into = original


def check_sharded_parameters_reach_pytorchs_files_whole(case):
    expected = state_of(seeded(wide)())
    for plan in every_plan(case)[1:]:
        model = case.rt.distribute(seeded(wide)(), plan)
        with shared_folder(case) as path:
            torch.save(model.state_dict(), own := path / f"{case.rt.rank}.pt")
            case.equal(dict(torch.load(own)), expected, f"torch.save under {plan}")
            case.equal(read(own), expected)
            dcp.save(model.state_dict(), checkpoint_id=path / "distributed")
            plain = state_of(seeded(wide, 1)())
            dcp.load(plain, checkpoint_id=path / "distributed")
            case.equal(plain, expected, f"torch.distributed.checkpoint under {plan}")
            case.equal({key: read(path / "distributed")[key] for key in expected}, expected)
            with case.raises(Exception, "full_tensor|memory|storage"):
                safetensors.torch.save_file(model.state_dict(), path / f"{case.rt.rank}.safetensors")


def check_a_compiled_models_file_and_four_bit_floats_load(case):
    expected = state_of(seeded(wide)())
    pairs = torch.arange(100, 112, dtype=torch.uint8).reshape(3, 4)
    with shared_folder(case) as path:
        torch.save({f"_orig_mod.{key}": x for key, x in expected.items()}, own := path / f"{case.rt.rank}")
        case.equal(state_of(load(case.rt, own, case.rt.distribute(seeded(wide, 1)(), FSDP))), expected)
        safetensors.torch.save_file({"w": pairs.view(torch.float4_e2m1fn_x2)}, own)
        loaded = load(case.rt, own, {"w": torch.zeros_like(pairs).view(torch.float4_e2m1fn_x2)})["w"]
    case.expect(loaded.dtype is torch.float4_e2m1fn_x2 and loaded.view(torch.uint8).equal(pairs))


class Noting(nn.Identity):
    note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def check_a_run_that_torch_save_wrote_goes_on(case):
    def start(rt, seed):
        model = rt.distribute(seeded(lambda: nn.Sequential(*wide(), Noting(), Noting()), seed)())
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2])

    def go_on(rt, model, optimizer, schedule):
        train(rt, model, optimizer, 1)
        schedule.step()
        return train(rt, model, optimizer, 1)

    model, optimizer, schedule = first = start(Alone(), 0)
    go_on(Alone(), *first)
    model[-1].note, model[-2].note = notes = {"seen": torch.arange(3), 4: "four"}, torch.ones(2)
    with shared_folder(case) as path:
        state = {"model": model, "optimizer": optimizer, "schedule": schedule}
        torch.save({key: each.state_dict() for key, each in state.items()}, own := path / f"{case.rt.rank}")
        expected = go_on(Alone(), *first)
        case.rt.barrier()
        for plan in every_plan(case):
            model, optimizer, schedule = second = start(rt := Under(case.rt, plan), 1)
            state = {"model": model, "optimizer": optimizer, "schedule": schedule}
            with case.raises(dc.CheckpointError, r"The optimizer 'optimizer' cannot.*Put \{\} in its place"):
                load(case.rt, own, state, allow_extra=True)
            optimizer.load_state_dict(load(case.rt, own, state | {"optimizer": {}})["optimizer"])
            case.close(go_on(rt, *second), expected, str(plan), rtol=1e-4, atol=1e-5)
            case.equal([model[-1].note["seen"], model[-2].note], [notes[0]["seen"], notes[1]])
            case.expect(model[-1].note[4] == "four")
