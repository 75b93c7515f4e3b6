"""Saving and loading nests of tensors, plain values, random state and input positions."""

import contextlib
import itertools
import random
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from distcore import checkpoint
from distcore.errors import ArgumentError, CheckpointError, MismatchError
from distcore.sharding import Mesh, ShardingSpec
from distcore.testing import Case
from distcore.testing.fixtures import draws, random_array, random_mesh, random_spec, seed


@contextlib.contextmanager
def shared_folder(case: Case) -> Iterator[Path]:
    """Make a temporary folder on rank 0, and give its path to all ranks."""
    exchange, is_first = case.rt.backend.job.exchange, case.rt.rank == 0
    folder = Path(exchange(tempfile.mkdtemp(prefix="distcore-checkpoint-") if is_first else None)[0])
    yield folder
    exchange(None)
    if is_first:
        shutil.rmtree(folder)


def _split(case: Case, *dims: str | None) -> ShardingSpec:
    return ShardingSpec(Mesh({"all": len(case.rt.devices)}), dims)


def check_a_checkpoint_loads_into_any_layout(case: Case) -> None:
    rt = case.rt
    dtypes = ["float32", "bfloat16", "bool", "int64", "float64", "uint8"]
    arrays = {str(draw): random_array(case, dtypes[draw % 6]) for draw in draws(case, 6)}
    arrays |= {"scalar": case.random(()), "empty": case.random((0, 3)), "uneven": case.random((5, 7))}
    before, after = (
        {
            name: random_spec(case, random_mesh(case, shuffled=number % 2 == side), array.ndim)
            for number, (name, array) in enumerate(arrays.items())
        }
        for side in (0, 1)
    )
    with shared_folder(case) as path:
        checkpoint.save(rt, path, {name: rt.shard(array, before[name]) for name, array in arrays.items()})
        case.equal(checkpoint.read(path), arrays, "read")
        like = {name: rt.shard(np.zeros_like(array), after[name]) for name, array in arrays.items()}
        for name, tensor in checkpoint.load(rt, path, like=like).items():
            case.placed(tensor, arrays[name], after[name], name)
        for make in rt.tensor, np.array:
            loaded = checkpoint.load(rt, path, {name: make(np.zeros_like(x)) for name, x in arrays.items()})
            case.equal(loaded, arrays, "ordinary")


def check_variables_and_arrays_are_loaded_in_place(case: Case) -> None:
    rt = case.rt
    array = case.random((5, 3))
    rows, columns = _split(case, "all", None), _split(case, None, "all")
    variable, ordinary, host = rt.variable(0 * array, columns), rt.variable(0 * array), 0 * array
    with shared_folder(case) as path:
        checkpoint.save(rt, path, [rt.variable(array, rows), rt.tensor(array + 1), rt.variable(array + 2)])
        loaded = checkpoint.load(rt, path, like=[variable, ordinary, host])
    case.expect(loaded[0] is variable and loaded[1] is ordinary and loaded[2] is host)
    case.placed(variable.value(), array, columns)
    case.equal([ordinary, host], [array + 1, array + 2])


def check_every_mismatch_is_reported_before_anything_changes(case: Case) -> None:
    rt = case.rt
    ones = np.ones((4, 2), np.float32)
    kept = rt.variable(0 * ones, _split(case, "all"))
    like = {"fits": kept, "absent": rt.tensor(ones), "shape": rt.tensor(ones.T), "step": 0}
    with shared_folder(case) as path:
        checkpoint.save(rt, path, {"fits": ones, "spare": ones, "shape": ones, "step": 7})
        with case.raises(CheckpointError, r"missing.*'absent'.*extra.*'spare'.*'shape'.*\(2, 4\).*\(4, 2\)"):
            checkpoint.load(rt, path, like)
        case.equal(kept, 0 * ones)
        case.expect(like["step"] == 0)
        rename, transform = {"spare": "absent"}, {"shape": np.transpose}
        loaded = checkpoint.load(rt, path, like, rename=rename, transform=transform)
    case.equal([kept, loaded["shape"]], [ones, ones.T])
    case.expect(loaded["step"] == 7)


def check_an_error_on_one_rank_is_raised_on_all(case: Case) -> None:
    rt = case.rt
    is_last = rt.rank == rt.world_size - 1
    with shared_folder(case) as path:
        with case.raises(ArgumentError, "'x'.*object"):
            checkpoint.save(rt, path, {"x": object() if is_last else 1})
        if rt.world_size > 1:
            with case.raises(CheckpointError, "same state: 'y' is .* 'x' is"):
                checkpoint.save(rt, path, {"x" if is_last else "y": 1})
        checkpoint.save(rt, path, {"x": np.ones(2)})
        with case.raises(CheckpointError, r"'x' has shape \(3,\)"):
            checkpoint.load(rt, path, {"x": np.zeros(3 if is_last else 2)})


def check_each_rank_gets_its_own_values_back(case: Case) -> None:
    rt = case.rt
    inputs = case.per_rank((3,)) + np.arange(rt.world_size, dtype=np.float32)[:, None] * 100
    with shared_folder(case) as path:
        checkpoint.save(rt, path, {"own": case.mine(inputs), "rank": rt.rank, "same": rt.tensor(inputs)})
        like = {"own": rt.tensor(0 * inputs[0]), "rank": -1, "same": rt.tensor(0 * inputs)}
        loaded = checkpoint.load(rt, path, like)
        case.equal([loaded["own"], loaded["same"]], [inputs[rt.rank], inputs])
        case.expect(loaded["rank"] == rt.rank)
        case.equal(checkpoint.load(rt, path, like, from_rank=0)["own"], inputs[0])
        if rt.world_size > 1:
            case.equal(checkpoint.read(path)["own@1"], inputs[1])
            with case.raises(CheckpointError, "'own' differed between"):
                checkpoint.load(rt, path, like | {"own": rt.shard(inputs[0], _split(case, "all"))})


def check_random_state_goes_on_where_it_was(case: Case) -> None:
    rt = case.rt

    def state(number: int) -> dict[str, Any]:
        seed(number)
        return {"own": np.random.default_rng(number), "global": checkpoint.GlobalGenerators()}

    def draw(generators: dict[str, Any]) -> list[float]:
        return [generators["own"].random(), random.gauss(), np.random.normal()]

    with shared_folder(case) as path:
        draw(first := state(rt.rank))
        checkpoint.save(rt, path, first)
        expected = draw(first)
        case.expect(draw(checkpoint.load(rt, path, state(99))) == expected)


def check_an_asynchronous_save_keeps_the_old_values(case: Case) -> None:
    rt = case.rt
    array = case.random((64, 9))
    variable, host, history = rt.variable(array, _split(case, "all")), array.copy(), [1]
    with shared_folder(case) as path:
        pending = checkpoint.save_async(rt, path, {"variable": variable, "host": host, "history": history})
        variable.assign_add(1)
        host += 1
        history.append(2)
        pending.wait()
        loaded = checkpoint.load(rt, path, {"variable": variable, "host": host, "history": []})
    case.equal([variable, host], [array, array])
    case.expect(pending.done() and loaded["history"] == [1])


def check_input_resumes_at_the_next_batch(case: Case) -> None:
    rt = case.rt
    rows = 2 * len(rt.devices)

    class Shuffled:
        def __iter__(self) -> Iterator[np.ndarray]:
            return iter(np.random.permutation(5 * rows).astype(np.float32).reshape(5, rows))

    def own(context: Any) -> list[np.ndarray]:
        return [np.full(rows, 10 * step + context[0], np.float32) for step in range(5)]

    for source in Shuffled(), own:
        np.random.seed(1)
        batches = iter(feed := rt.shard_batches(source))
        next(batches), next(batches)
        with shared_folder(case) as path:
            checkpoint.save(rt, path, {"input": feed})
            rest = list(batches)
            np.random.seed(2)
            resumed = checkpoint.load(rt, path, {"input": rt.shard_batches(source)})["input"]
        case.equal(list(resumed), rest)
        case.expect(len(rest) == 3 and len(list(resumed)) == 5)


def check_a_batch_that_the_loop_has_fetched_ahead_is_given_again(case: Case) -> None:
    rt = case.rt
    if not rt.backend.differentiates:
        return
    model = rt.distribute({"w": rt.tensor(np.ones(2, np.float32))})
    source = [np.full((len(rt.devices), 2), number, np.float32) for number in range(6)]

    def train(step: Any, feed: Any, lead: int, save_to: Path | None = None) -> list[int]:
        seen, batches = [], iter(feed)
        waiting = list(itertools.islice(batches, lead))
        while waiting := [*waiting, *itertools.islice(batches, 1)]:
            step(model, batch := waiting.pop(0))
            seen.append(int(rt.gather(batch)[0, 0]))
            if save_to and len(seen) == 3:
                checkpoint.save(rt, save_to, feed)
        return seen

    gradient = rt.value_and_grad(lambda weights, batch: rt.mean(batch * weights["w"]))
    for step, lead in itertools.product(case.modes(gradient), (0, 1)):
        with shared_folder(case) as path:
            train(step, rt.shard_batches(source), lead, path)
            seen = train(step, checkpoint.load(rt, path, rt.shard_batches(source)), lead)
        case.expect(seen == [3, 4, 5], f"{lead=}: {seen}")


def check_a_save_that_only_some_ranks_start_is_a_mismatch(case: Case) -> None:
    rt = case.rt
    with shared_folder(case) as path, checkpoint.Manager(rt, path) as manager:
        for first, others in [
            (lambda: checkpoint.save(rt, path, {}), lambda: rt.all_reduce(rt.tensor(case.random((2,))))),
            (lambda: checkpoint.save_async(rt, path, {}), lambda: checkpoint.load(rt, path, {})),
            (lambda: manager.finish(1, {}), rt.barrier),
        ][: 3 * (rt.world_size > 1)]:
            with case.raises(MismatchError, "checkpoint"):
                (others if rt.rank else first)()
            rt.barrier()
        case.expect(not any(path.iterdir()))


def check_input_resumes_in_a_later_pass_with_another_batch_size(case: Case) -> None:
    rt = case.rt
    unit = len(rt.devices)

    class Reshuffled:
        """Like a seeded ``tf.data.Dataset``, it has another order in each pass."""

        def __init__(self, size: int, share: int = 0, shares: int = 1) -> None:
            self.rng = np.random.default_rng(0)
            self.size, self.own = size // shares, slice(share, None, shares)

        def __iter__(self) -> Iterator[np.ndarray]:
            order = self.rng.permutation(12 * unit).astype(np.float32)[self.own]
            return iter(order.reshape(-1, self.size))

    def examples(batches: Any) -> np.ndarray:
        return np.sort(np.concatenate([rt.gather(batch) for batch in batches]))

    for source in Reshuffled, lambda size: lambda context: Reshuffled(size, *context):
        list(feed := rt.shard_batches(source(2 * unit)))
        batches = iter(feed)
        next(batches), next(batches)
        with shared_folder(case) as path:
            checkpoint.save(rt, path, feed)
            rest = examples(batches)
            for size in unit, 3 * unit:
                case.equal(examples(checkpoint.load(rt, path, rt.shard_batches(source(size)))), rest)


def check_a_placeholder_gets_containers_and_keys_as_they_were(case: Case) -> None:
    rt = case.rt
    array = case.random((5, 2))
    saved = {0: [rt.shard(array, _split(case, "all"))], "a.b": (array, {"": rt.tensor(array), "1": 0.5})}
    with shared_folder(case) as path:
        checkpoint.save(rt, path, {"grown": saved})
        loaded = checkpoint.load(rt, path, {"grown": None})["grown"]
    (sharded,), (host, inner) = loaded[0], loaded["a.b"]
    case.expect(list(map(type, [*loaded.values(), host])) == [list, tuple, np.ndarray])
    case.expect(list(inner) == ["", "1"] and rt.backend.ops.is_tensor(inner[""]))
    case.equal([sharded, host, inner[""]], [array] * 3)


def check_a_load_that_fails_on_one_rank_changes_nothing_on_any(case: Case) -> None:
    rt = case.rt
    array = case.random((5, 3))

    class Picky:
        def __init__(self, count: int, refuses: bool = False) -> None:
            self.count, self.refuses = count, refuses

        def state_dict(self) -> dict[str, int]:
            return {"count": self.count}

        def load_state_dict(self, state: dict[str, int]) -> None:
            self.count = state["count"]
            if self.refuses and self.count:
                raise CheckpointError("It refuses.")

    def state(n: int, refuses: bool = False) -> dict[str, Any]:
        tensors = [rt.variable(array + n, _split(case, "all")), rt.variable(array + n), array + n]
        others = {"rng": np.random.default_rng(n), "step": n, "picky": Picky(n, refuses)}
        return {"tensors": [*tensors, rt.tensor(array + n)], **others}

    def expect_unchanged(like: dict[str, Any]) -> None:
        case.equal(like["tensors"], [array] * 4)
        case.expect(like["rng"].random() == np.random.default_rng(0).random())
        case.expect(like["step"] == like["picky"].count == 0)

    with shared_folder(case) as path:
        checkpoint.save(rt, path, state(1))
        with case.raises(CheckpointError, "It refuses"):
            checkpoint.load(rt, path, like := state(0, rt.rank == rt.world_size - 1))
        expect_unchanged(like)
        if rt.rank == 0:
            file = max(path.glob("*.safetensors"))
            data = file.read_bytes()
            file.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
        with case.raises(CheckpointError, "checksum"):
            checkpoint.load(rt, path, like := state(0))
        expect_unchanged(like)
