"""The training run behind the fixtures. It keeps to calls that the release had."""

import collections
import random
from pathlib import Path

import numpy as np

import distcore as dc

PLAN = dc.Plan({"data": 2, "model": 2}, {"up": {"out": "model"}}, fsdp="data")
EXAMPLES = np.random.default_rng(0).normal(size=(32, 6)).astype(np.float32)
BATCH_SIZE = 8


class Run:
    def __init__(self, rt, framework, seed):
        random.seed(seed)
        np.random.seed(seed)
        self.rt, self.framework = rt, framework
        self.folder = Path(__file__).with_name(rt.backend.name)
        self.state = framework.start(rt, seed) | {
            "random": dc.checkpoint.GlobalGenerators(),
            "noise": np.random.default_rng([seed, rt.rank]),
            "steps": 0,
            "recent": collections.deque(maxlen=3),
            "best": {},
        }

    def train(self, batches):
        """Take a step for each batch, and return what each batch held."""
        state, seen = self.state, []
        for batch in batches:
            seen.append(self.examples_in(batch))
            self.framework.step(self.rt, state, batch)
            state["steps"] += 1
            state["recent"].append(state["steps"])
            state["best"] = {"step": state["steps"], "at": {"row": seen[-1][0]}}
        return seen

    def examples_in(self, batch):
        """Return the number of each example that this rank has, for every rank."""
        rows = np.concatenate([self.rt.to_numpy(x) for x in self.rt.local_shards(batch)])
        return np.array(self.rt.backend.job.exchange((rows[:, None] == EXAMPLES).all(2).argmax(1).tolist()))

    def future(self, rest_of_pass):
        """Return the state now, the next draws, the batches to the end of the next pass, and the result."""
        rt, state, framework = self.rt, self.state, self.framework
        found = {f"now.{name}": rt.gather(x).copy() for name, x in framework.tensors(state).items()}
        found["now.plain"] = np.array([state["steps"], *state["recent"], state["best"]["step"]])
        found["now.row"] = state["best"]["at"]["row"]
        draws = [random.random(), np.random.rand(), state["noise"].random(), *framework.draws(state)]
        found["now.draws"] = np.array(rt.backend.job.exchange(draws))
        found["now.batches"] = np.stack(self.train(rest_of_pass) + self.train(state["input"]))
        return found | {f"later.{name}": rt.gather(x) for name, x in framework.tensors(state).items()}


class Shuffled:
    """A source whose order follows from NumPy's global generator."""

    def __iter__(self):
        return iter(np.random.permutation(EXAMPLES).reshape(-1, BATCH_SIZE, EXAMPLES.shape[1]))
