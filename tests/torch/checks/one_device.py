"""Running a program on a sharded batch, and on one device without distcore."""

import contextlib
import copy
import traceback
from unittest import mock

import torch

from distcore_torch.rows.group import RowGroup


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def randint(high, *shape, seed=0):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(seed))


@contextlib.contextmanager
def gathers():
    """Yield a list that gets the dtype and the size of each tensor whose rows are gathered."""
    seen, gather = [], RowGroup.gather

    def noting(self, part, dim, owners, asked=False):
        whole = gather(self, part, dim, owners, asked)
        seen.append((whole.dtype, whole.numel()))
        return whole

    with mock.patch.object(RowGroup, "gather", noting):
        yield seen


def listed(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def weighed(results):
    """Return a scalar that depends on each element in another way."""
    floats = [each for each in listed(results) if torch.is_tensor(each) and each.requires_grad]
    floats = [torch.view_as_real(each) if each.is_complex() else each for each in floats]
    return sum((each * randn(*each.shape, seed=7)).sum() for each in floats)


def same_function(case, function, inputs, note, atol=2e-5):
    """Compare a function's results and its inputs' gradients. Return what the function itself gathered."""

    def run(tensors):
        tensors = [t.clone().requires_grad_() if t.is_floating_point() else t.clone() for t in tensors]
        with gathers() as gathered:
            results = listed(function(*(t * 1 if t.requires_grad else t for t in tensors)))
        if torch.is_tensor(loss := weighed(results)):
            loss.backward()
        return results, [t.grad for t in tensors], gathered

    *wanted, _ = run(inputs)
    try:
        *got, gathered = run(case.rt.shard_batch(tuple(inputs)))
    except Exception:
        case.expect(False, f"{note}: {traceback.format_exc(-4)}")
        return []
    case.close(got, wanted, note, rtol=1e-4, atol=atol)
    kinds = [[getattr(each, "dtype", None) for each in results] for results in (got[0], wanted[0])]
    case.expect(kinds[0] == kinds[1], f"{note}: dtypes {kinds[0]}, not {kinds[1]}")
    return gathered


def same_training(case, model, loss_of, batches, plan=None, note="", rtol=1e-4):
    """Compare each step's loss, gradients and buffers, relative to their norms. Return the new model."""
    rt, alone = case.rt, copy.deepcopy(model)
    model = rt.distribute(model, plan)
    for step, batch in enumerate(batches):
        outcomes = []
        for each, rows in ((alone, copy.deepcopy(batch)), (model, rt.shard_batch(copy.deepcopy(batch)))):
            each.zero_grad()
            (loss := loss_of(each, rows)).backward()
            gradients = {name: p.grad for name, p in each.named_parameters() if p.grad is not None}
            outcomes.append({"loss": loss, **gradients, **dict(each.named_buffers())})
        wanted, got = ({k: torch.tensor(rt.gather(v)).double() for k, v in o.items()} for o in outcomes)
        case.expect(wanted.keys() == got.keys(), f"{note}, step {step}: {wanted.keys() ^ got.keys()}")
        floor = 1e-2 * max(wanted[name].norm() for name in gradients if name in wanted)
        errors = {k: (got[k] - v).norm() / max(v.norm(), floor) for k, v in wanted.items() if k in got}
        wrong = {name: float(error) for name, error in errors.items() if not error <= rtol}
        case.expect(not wrong, f"{note}, step {step}, under {plan}: {str(wrong)[:300]}")
    return model
