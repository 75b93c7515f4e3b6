"""Random programs that work along and across the rows of a batch, against the same programs on one device."""

import random

import jax
import jax.numpy as jnp
import numpy as np

import distcore as dc

PROGRAMS, WIDTH = 8, 37

ALONG = {
    "tanh": lambda h, b: jnp.tanh(h),
    "softmax": lambda h, b: jax.nn.softmax(h, 1) * WIDTH,
    "centre": lambda h, b: h - h.mean(1, keepdims=True),
    "mask": lambda h, b: h * b["mask"],
    "pick": lambda h, b: h + jnp.take_along_axis(h, b["labels"][:, None], 1),
    "time-major": lambda h, b: jnp.cumsum(h.T, 0).T / 4,
}
SUMS = {
    "batch mean": lambda h, b: h - h.mean(0),
    "batch norm": lambda h, b: (h - h.mean(0)) / jnp.sqrt(h.var(0) + 0.1),
    "share": lambda h, b: h / (1 + jnp.abs(h).sum() / b["mask"].sum()),
    "length": lambda h, b: h + h.sum(0) / len(h),
}
ACROSS = {
    "roll": lambda h, b: h + jnp.roll(h, 1, 0),
    "reverse": lambda h, b: h[::-1],
    "index": lambda h, b: h[b["labels"] % len(h)],
    "cumsum": lambda h, b: jnp.cumsum(h, 0) / 2,
    "attend": lambda h, b: jax.nn.softmax(h @ h.T / WIDTH) @ h,
    "first": lambda h, b: h - h[:1] / 2,
    "position": lambda h, b: h * jnp.arange(1, 1 + len(h))[:, None] / len(h),
    "maximum": lambda h, b: h - h.max(0),
}
LOSSES = {
    "mean": lambda h, b: jnp.mean(h**2),
    "sum": lambda h, b: jnp.sin(h).sum(),
    "masked": lambda h, b: (h**2 * b["mask"]).sum() / b["mask"].sum(),
    "labels": lambda h, b: -jax.nn.log_softmax(h)[jnp.arange(len(h)), b["labels"]].mean(),
    "contrastive": lambda h, b: -jnp.diagonal(jax.nn.log_softmax(h @ jnp.tanh(h).T / WIDTH)).mean(),
    "hardest": lambda h, b: jax.lax.top_k((h**2).mean(1), 3)[0].mean(),
}


def draw_program(seed):
    """Every other program meets rows only in sums, so that `value_and_grad` can run it shard by shard."""
    rng = random.Random(seed)
    pool = ALONG | SUMS | (ACROSS if seed % 2 else {})
    names = [*rng.choices(list(pool), k=3), rng.choice(list(ACROSS if seed % 2 else SUMS))]
    rng.shuffle(names)
    last = rng.choice(list(LOSSES)[: None if seed % 2 else 3])

    def loss(params, x, batch):
        h = x @ params["first"]
        for place, name in enumerate(names):
            h = pool[name](h, batch)
            h = h @ params["second"] if place == 1 else h
        return LOSSES[last](h, batch), h

    return f"program {seed}: {', '.join(names)}, then {last}", loss


def check_random_programs_equal_one_device(case):
    rt, rng = case.rt, case.rng
    rows = 2 * len(rt.devices)
    shapes = {"first": (32, WIDTH), "second": (WIDTH, WIDTH)}
    plain = {name: (rng.normal(size=shape) / 6).astype(np.float32) for name, shape in shapes.items()}
    x = rng.normal(size=(rows, 32)).astype(np.float32)
    mask = (np.arange(WIDTH) < rng.integers(1, WIDTH, (rows, 1))).astype(np.float32)
    batch = {"mask": mask, "labels": rng.integers(0, WIDTH, rows).astype(np.int32)}
    for seed in range(PROGRAMS):
        name, loss = draw_program(seed)
        expected = jax.jit(jax.value_and_grad(loss, has_aux=True))(plain, x, batch)
        for plan in (None, dc.Plan({"data": -1}, fsdp="data")):
            params = rt.distribute(plain, plan)
            got = jax.jit(rt.value_and_grad(loss, has_aux=True))(params, *rt.shard_batch((x, batch)))
            for part, wanted in zip(
                (*got[0], *got[1].values()), (*expected[0], *expected[1].values()), strict=True
            ):
                case.close(
                    part, wanted, f"{name}, {plan}", rtol=1e-4, atol=1e-5 * float(np.abs(wanted).max()) + 1e-6
                )
