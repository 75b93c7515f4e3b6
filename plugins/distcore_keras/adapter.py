"""What Keras's `fit`, `evaluate` and `predict` need from the framework under Keras."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from distcore.backend import Training
from distcore.sharding import Mesh


class Evidence(NamedTuple):
    """Checksums of one rank's input. Each proves something if all ranks have the same one."""

    whole: int | None = None
    """Proves that all ranks read the same examples, although they may shuffle and change them at random."""
    before_sharding: int | None = None
    """Proves that each rank reads its own share of the same examples."""


class Adapter(ABC):
    """One for each runtime. A batch is a nest of tensors and None."""

    def __init__(self, training: Training) -> None:
        self.training = training
        self.peers = training.network.world()

    @abstractmethod
    def gather(self, numbers: Sequence[int]) -> list[list[int]]:
        """Return a few signed 64-bit integers from each rank."""

    @abstractmethod
    def is_sharded(self, value: Any) -> bool:
        """Whether this is a tensor of a sharded batch, or a variable that a plan has laid out."""

    # Input

    @abstractmethod
    def evidence(self, data: Any) -> Evidence:
        """Return what the structure of one of the framework's input pipelines shows."""

    @abstractmethod
    def as_input(self, batches: Callable[[], Iterator[Any]]) -> Any:
        """Return an input for `fit` whose batches reach the step as they are."""

    @abstractmethod
    def as_batch(self, given: Any) -> tuple[Any, int]:
        """Return what Keras has read for a step as a batch, and a checksum of it unless it is sharded."""

    @abstractmethod
    def real_rows(self, value: Any) -> np.ndarray | None:
        """Return a bool for each row if this is a tensor of a padded batch. That may be a collective."""

    @abstractmethod
    def from_first(self, batch: Any, sizes_of_first: Callable[[list[int]], list[int]]) -> Any:
        """Return rank 0's batch. The function gives its sizes for this rank's, and is the only comparison."""

    @abstractmethod
    def shard(self, batch: Any, counts: list[int] | None = None) -> Any:
        """Shard a global batch for data parallelism or, given each rank's rows, join their parts of one."""

    # Models

    @abstractmethod
    def take_in(self, model: Any, mesh: Mesh | None) -> None:
        """Distribute the variables that a model has gained. It has a mesh if a plan has sharded it."""

    @abstractmethod
    def compare_replicas(self, model: Any, occasion: str) -> None:
        """Raise `DriftError` if ranks differ in a model's weights or in its optimizer's settings."""

    @abstractmethod
    def compile(self, step: Callable[[Any], Any], mesh: Mesh, eager: bool) -> Callable[[Any], Any]:
        """Return a sharded model's step as a function that gives ordinary tensors."""

    @abstractmethod
    def forget_traces(self, model: Any) -> None:
        """Have a model's functions compiled again, because its variables have other storage."""

    @abstractmethod
    def unsharded(self, variables: Sequence[Any], keep: bool) -> contextlib.AbstractContextManager[None]:
        """Gather the sharded variables. A rank that is to `keep` them has ordinary ones inside the scope."""
