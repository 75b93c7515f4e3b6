"""A pipeline: each device holds one stage of a model, and micro-batches flow from stage to stage.

The stages' weights are one stacked variable, and `permute` hands each activation on. The same file runs on
every backend:

    distcore run -n 4 --backend torch pipeline.py
    distcore run -n 1 --devices-per-process 8 --backend jax pipeline.py
"""

import numpy as np

import distcore as dc

WIDTH, ROWS, MICRO_BATCHES = 16, 4, 6


def layer(x, weight):
    y = x @ weight
    return x + y / (1 + y * y)


def main():
    with dc.init() as rt:
        mesh = rt.mesh(stage=-1)
        stages = mesh.size
        generator = np.random.default_rng(0)
        initial = generator.normal(0, 0.2, (stages, WIDTH, WIDTH)).astype(np.float32)
        inputs = generator.normal(0, 1, (MICRO_BATCHES, ROWS, WIDTH)).astype(np.float32)

        weights = dc.StackedVariable(rt.variable(initial), axis="stage")
        onwards = [(stage, stage + 1) for stage in range(stages - 1)]

        def run(batches, is_first):
            """What one stage does. In each tick it works on the micro-batch that it has just received."""
            received, finished = 0, []
            for tick in range(MICRO_BATCHES + stages - 1):
                fresh = is_first * batches[tick] if tick < MICRO_BATCHES else 0
                output = layer(received + fresh, weights.value())  # This stage's own [WIDTH, WIDTH] slice.
                finished.append(output)
                received = rt.permute(output, onwards, axis="stage")  # The first stage receives zeros.
            return rt.broadcast(finished[stages - 1 :], root=stages - 1, axis="stage")

        whole, by_stage = dc.ShardingSpec(mesh, ()), dc.ShardingSpec(mesh, ("stage",))
        is_first = (np.arange(stages) == 0).astype(np.float32)
        outputs = rt.gather(rt.manual(run, (whole, by_stage), whole)(inputs, is_first))

        sequential = inputs
        for weight in initial:
            sequential = layer(sequential, weight)
        np.testing.assert_allclose(outputs, sequential, rtol=1e-4, atol=1e-5)
        if rt.rank == 0:
            print(f"{stages} stages match the sequential result within {abs(outputs - sequential).max():.1e}")


if __name__ == "__main__":
    main()
