"""Models and optimizers whose replicas drift apart, on four ranks."""

import torch
from torch import nn

import distcore as dc
from distcore.replicas import DriftError, check_replicas


def check_a_trained_model_is_whole_until_one_rank_changes_it(case):
    rt = case.rt
    for plan in (None, dc.Plan(mesh={"data": -1, "model": 2}, rules={"0": {"out": "model"}})):
        torch.manual_seed(rt.rank)
        model = nn.Sequential(nn.Linear(3, 6), nn.Dropout(), nn.Linear(6, 2), nn.BatchNorm1d(2))
        model, optimizer = rt.distribute(model, plan, optimizer=torch.optim.Adam(model.parameters()))
        rt.mean(model(rt.shard_batch(case.random((12, 3)))).square().sum(1)).backward()
        optimizer.step()
        state = {"model": model, "optimizer": optimizer, "random": dc.checkpoint.GlobalGenerators()}
        check_replicas(rt, state)
        if rt.rank == 3:
            weight = next(model.parameters())
            for tensor in (weight.detach(), optimizer.state[weight]["exp_avg"]):
                (tensor.to_local() if hasattr(tensor, "to_local") else tensor).add_(1)
            optimizer.param_groups[0]["lr"] = 1.0
        names = ["model.0.weight", "optimizer.exp_avg.model.0.weight", "optimizer.param_groups.0"]
        with case.raises(DriftError, "for 3 of" + "".join(f".*'{name}': rank 3 differs" for name in names)):
            check_replicas(rt, state)
