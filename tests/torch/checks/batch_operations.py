"""PyTorch's functions on a sharded batch, against the same calls on one device."""

import random

import numpy as np
import torch
from one_device import randint, randn, same_function
from torch import nn
from torch.nn import functional as F

ROWS = 12
X, Y = randn(ROWS, 5, 4), randn(ROWS, 5, 4, seed=1)
LABELS = randint(4, ROWS, 5).masked_fill(torch.arange(ROWS)[:, None] < torch.arange(5), -100)
W, ORDER = randn(4, 4, seed=2), torch.randperm(ROWS, generator=torch.Generator().manual_seed(0))
CLASSES = torch.tensor([0.5, 2, 1, 3])


def assigned(x, index, value):
    x[index] = value
    return x


def changed_through_views(x):
    x[1][2] = 5
    x[7].mul_(2)
    x[3:9:2, 1].zero_()
    for row in x.detach():
        row[0] += 1
    return x


def seeded(build):
    torch.manual_seed(0)
    return build().requires_grad_(False)


ON_PARTS = {
    "arithmetic": lambda x, y, t: (2 - x * y / (1 + y.abs()) + W[0], torch.where(x > y, x, 0.5), x.max(y)),
    "in place": lambda x, y, t: x.mul_(2).add_(y).clamp_(min=0),
    "whole operand": lambda x, y, t: x * X + Y[:, :1],
    "length": lambda x, y, t: (x / len(x), x * (1.0 / x.shape[0]), x.sum() / x.numel()),
    "sums": lambda x, y, t: (x.sum(), x.mean(0), x.mean((0, 2), keepdim=True), x.sum(1), (t > 0).sum()),
    "masked mean": lambda x, y, t: (x[..., 0] * (t >= 0)).sum() / (t >= 0).sum(),
    "extremes": lambda x, y, t: (x.max(), x.amin(0), x.round().amax((0, 1)), t.min(), *x.max(1)),
    "truth": lambda x, y, t: ((t < 0).any(), (t < 0).all(0), t.count_nonzero(), torch.equal(x, y)),
    "spread": lambda x, y, t: (x.var(), x.std(0), *torch.var_mean(x, (0, 1), correction=0), x.var(False)),
    "norms": lambda x, y, t: (x.norm(), x.norm(1, 0), torch.linalg.vector_norm(x, torch.inf), x.norm(dim=2)),
    "logsumexp": lambda x, y, t: (x.logsumexp(0), x.logsumexp((0, 1), True)),
    "nan": lambda x, y, t: (x.detach().log().nanmean(), x.detach().log().nansum(0)),
    "half": lambda x, y, t: (x.detach().round().half().sum().float(), t.bfloat16().mean(1).float()),
    "complex": lambda x, y, t: (torch.complex(x, y).sum(0).abs(), torch.fft.rfft(x, dim=1).abs()),
    "time major": lambda x, y, t: x.transpose(0, 1).reshape(-1, 4).tanh().view(5, ROWS, 4).permute(1, 2, 0),
    "heads": lambda x, y, t: x.transpose(0, 1).reshape(5, ROWS * 2, 2).transpose(0, 1).sum(1),
    "squeeze": lambda x, y, t: (x[:, :1].squeeze(), x[None].squeeze(0), x.unsqueeze(1).flatten(0, 1).mT),
    "stacking": lambda x, y, t: (torch.stack([x, y]), torch.cat([x, Y, y], 1), torch.stack([x, y], -1)),
    "two views": lambda x, y, t: torch.sub(*torch.cat([x, y]).tanh().chunk(2)),
    "whole rows joined": lambda x, y, t: torch.cat([Y[:5], x]).sum(0),
    "slices": lambda x, y, t: (x[2:9], x[::5, 1], x[:, None, 1:3], x[..., -1], *x.split([1, 7, 4])),
    "moving rows": lambda x, y, t: (x.roll(1, 0), x.flip(0), x[ORDER], x.index_select(0, ORDER[:5])),
    "repeats": lambda x, y, t: (x.repeat(2, 1, 1), x.repeat_interleave(2, 0), x[:, :1].expand(-1, 3, -1)),
    "masks": lambda x, y, t: (x[t >= 0], x[x > 0].mean(), x[t[:, 4] >= 0], x.transpose(0, 1)[(t > 0).T]),
    "picking": lambda x, y, t: (x[torch.arange(len(x)), t[:, 0].abs() % 5], W[t % 4], x[:, [0, 2], [1, 3]]),
    "assignment": lambda x, y, t: assigned(assigned(x, t < 0, 3.0), (slice(2, 9), 0), y[2:9, 1]),
    "masked assignment": lambda x, y, t: assigned(x, t > 0, y[t > 0]),
    "assigned rows": lambda x, y, t: assigned(assigned(x, ORDER[:4], Y[:4]), 5, W[0]),
    "gather": lambda x, y, t: (x.gather(2, (t % 4)[..., None]), x.scatter(2, (t % 4)[..., None], 1.0)),
    "index_add": lambda x, y, t: x.index_add(0, ORDER[:6], y[ORDER[:6]]),
    "into a whole tensor": lambda x, y, t: torch.zeros(4, 4).index_add_(0, t[:, 0] % 4, x[:, 0]),
    "counts": lambda x, y, t: (W.scatter_add(0, t[:, :4] % 4, x[:, 0]), (t[:, 0] % 4).bincount()),
    "along rows": lambda x, y, t: (x.softmax(1), x.cumsum(2), *x.topk(2), *x.sort(1), F.normalize(x, dim=2)),
    "products": lambda x, y, t: (x @ W, x @ y.mT, x[:, 0].T @ y[:, 0], torch.einsum("bij,bik->jk", x, y)),
    "factories": lambda x, y, t: (x.new_ones(x.shape[0], 2), torch.zeros_like(x), F.one_hot(t % 4)),
    "layers": lambda x, y, t: (F.conv1d(x, X[:3, :, :2]), F.layer_norm(x, (5, 4)), F.pad(x, (1, 2))),
    "pools": lambda x, y, t: (F.max_pool1d(x, 2), F.interpolate(x, 7), F.group_norm(x, 1)),
    "attention": lambda x, y, t: seeded(lambda: nn.MultiheadAttention(4, 2, batch_first=True))(x, y, y),
    "recurrent": lambda x, y, t: seeded(lambda: nn.LSTM(4, 3, 2))(x.transpose(0, 1))[1],
    "cell": lambda x, y, t: seeded(lambda: nn.GRUCell(4, 4))(x[:, 0], y[:, 0]),
    "batch norm": lambda x, y, t: F.batch_norm(x, None, None, training=True),
    "distributions": lambda x, y, t: torch.distributions.Normal(x, y.exp()).log_prob(y).mean(),
}
GATHERING = {
    "contrastive": lambda x, y, t: F.cross_entropy((x[:, 0] @ y[:, 0].T).T, torch.arange(len(x))),
    "mixup": lambda x, y, t: (x + x[ORDER], x - x.roll(1, 0), x[1:] - x[:-1]),
    "ranking": lambda x, y, t: (*x.topk(3, 0), *x.flatten().sort(), x.median(), x.argmax(), *x.max(0)),
    "across": lambda x, y, t: (x.softmax(0), x.cumsum(0), x.prod(0), torch.cdist(x[:, 0], y[:, 0])),
    "one row": lambda x, y, t: (x[3], x[-1, 2], x[:1] * y, sum(row.sum() for row in x)),
    "views": lambda x, y, t: changed_through_views(x),
    "positions": lambda x, y, t: (x[torch.where(t > 0)], t.unique(), x[t[:, 0].abs() % ROWS], t.nonzero()),
    "queue": lambda x, y, t: assigned(torch.zeros(20, 4), slice(3, 3 + ROWS), x[:, 0]),
    "regrouped": lambda x, y, t: (x.view(5, -1), x.view(2, 6, 20).mean(0)),
    "no rule": lambda x, y, t: (torch.kron(x[:, 0], W), x.clone().renorm_(2, 1, 0.5)),
    "numbers": lambda x, y, t: (torch.tensor(t.tolist()), torch.tensor(x.detach().numpy()), x.sum().item()),
}


def losses(reduction):
    options = {"reduction": reduction}
    probabilities, signs = torch.sigmoid, lambda t: (t[:, 4] % 2) * 2 - 1
    return {
        "cross_entropy": lambda x, y, t: F.cross_entropy(x.view(-1, 4), t.view(-1), **options),
        "class weights": lambda x, y, t: F.cross_entropy(x.mT, t, CLASSES, label_smoothing=0.1, **options),
        "soft labels": lambda x, y, t: F.cross_entropy(x[:, 0], y[:, 0].softmax(1), CLASSES, **options),
        "time major": lambda x, y, t: F.nll_loss(x.permute(1, 2, 0), t.T % 4, ignore_index=2, **options),
        "whole labels": lambda x, y, t: F.cross_entropy(x.mT, LABELS, **options),
        "mse": lambda x, y, t: (F.mse_loss(x, y, **options), F.mse_loss(x, y, weight=X.abs(), **options)),
        "l1": lambda x, y, t: [f(x, y, **options) for f in (F.l1_loss, F.smooth_l1_loss, F.huber_loss)],
        "bce": lambda x, y, t: F.binary_cross_entropy(probabilities(x), probabilities(y), CLASSES, **options),
        "logits": lambda x, y, t: F.binary_cross_entropy_with_logits(x, y, pos_weight=CLASSES, **options),
        "kl": lambda x, y, t: F.kl_div(
            x, y, log_target=True, reduction=reduction.replace("mean", "batchmean")
        ),
        "poisson": lambda x, y, t: F.poisson_nll_loss(x, y.abs(), **options),
        "gaussian": lambda x, y, t: F.gaussian_nll_loss(x, y, y.exp(), **options),
        "soft margin": lambda x, y, t: F.soft_margin_loss(x, y.detach().sign(), **options),
        "hinge": lambda x, y, t: F.hinge_embedding_loss(x, y.detach().sign(), **options),
        "ranking": lambda x, y, t: F.margin_ranking_loss(x[:, 0, 0], y[:, 0, 0], signs(t), **options),
        "cosine": lambda x, y, t: F.cosine_embedding_loss(x[:, 0], y[:, 0], signs(t), **options),
        "triplet": lambda x, y, t: F.triplet_margin_loss(x[:, 0], y[:, 0], y[:, 1], **options),
        "distance": lambda x, y, t: F.triplet_margin_with_distance_loss(x[:, 0], y[:, 0], y[:, 1], **options),
        "multi margin": lambda x, y, t: F.multi_margin_loss(x[:, 0], t[:, 0] % 4, weight=CLASSES, **options),
        "multilabel": lambda x, y, t: F.multilabel_margin_loss(x[:, 0], t[:, :4].clamp(min=-1), **options),
        "soft multilabel": lambda x, y, t: F.multilabel_soft_margin_loss(x[:, 0], y[:, 0], **options),
        "ctc": lambda x, y, t: F.ctc_loss(
            x.transpose(0, 1).log_softmax(2),
            t[:, :2] % 3 + 1,
            torch.full([ROWS], 5),
            t[:, 4] % 2 + 1,
            **options,
        ),
    }


def check_operations_that_need_no_gather(case):
    for name, function in ON_PARTS.items():
        gathered = same_function(case, function, (X, Y, LABELS), name)
        case.expect(not gathered, f"{name} gathered {gathered}")


def check_operations_that_mix_rows(case):
    for name, function in GATHERING.items():
        same_function(case, function, (X, Y, LABELS), name)


def check_every_built_in_loss(case):
    for reduction in ("mean", "sum", "none"):
        for name, function in losses(reduction).items():
            gathered = same_function(case, function, (X, Y, LABELS), f"{name}, {reduction}")
            case.expect(not gathered, f"{name}, {reduction} gathered {gathered}")


def _step(rng, shape):
    """Return a random operation on a tensor of some shape, as text, so that a failure shows the program."""
    dim, other = rng.randrange(len(shape)), rng.randrange(len(shape))
    size, before = shape[dim], ":, " * dim
    start = rng.randrange(size)
    picks = [rng.randrange(size) for _ in range(rng.randint(1, 6))]
    factor = rng.choice([n for n in range(1, size + 1) if size % n == 0])
    return rng.choice(
        [
            *("x.tanh()", "x * x.sigmoid()", "x / len(x)", "x - x.mean()", "x.flatten()", "x[x > -0.3]"),
            *(f"x.{name}({dim}, keepdim=True) + x" for name in ("sum", "mean", "amax", "logsumexp")),
            *(
                f"x.{name}({dim})"
                for name in ("sum", "mean", "amin", "softmax", "cumsum", "flip", "unsqueeze")
            ),
            *(f"x.transpose({dim}, {other})", f"x.roll({start}, {dim}) * x", f"x.sort({dim}).values"),
            *(f"x.topk({start + 1}, {dim}).values", f"x[{before}{start}:]", f"x[{before}::2]"),
            *(f"x[{before}{picks}]", f"x[{before}{start}]", f"torch.cat([x, x.cos()], {dim})"),
            *(f"torch.stack([x, -x], {dim})", f"x.unflatten({dim}, ({factor}, -1))"),
            *(f"x.flatten({min(dim, other)}, {max(dim, other)})", f"x.repeat_interleave(2, {dim})"),
            f"x.movedim({dim}, -1) @ randn({size}, 3)",
            f"(lambda m: m @ m.T / 4)(x.movedim({dim}, 0).reshape({size}, -1)[:20]).tanh()",
            f"assigned(x.clone(), np.s_[{before}{start}:], 0.5)",
            f"x / (1 + x.norm(dim={dim}, keepdim=True))",
        ]
    )


def check_random_programs(case):
    names = {"torch": torch, "randn": randn, "assigned": assigned, "np": np}
    for seed in range(120):
        rng, steps = random.Random(seed), []
        x = start = randn(rng.choice([1, 2, 3]) * case.rt.world_size, 3, 4, seed=seed).double()
        names["randn"] = lambda *shape: randn(*shape).double()
        while len(steps) < 6 and x.ndim and 0 < x.numel() < 2000:
            steps.append(_step(rng, x.shape))
            x = eval(steps[-1], names | {"x": x})

        def program(x, steps=steps):
            for step in steps:
                x = eval(step, names | {"x": x})
            return x

        same_function(case, program, [start], f"{tuple(start.shape)}: {'; '.join(steps)}", atol=1e-6)
