"""Making one global batch of rows that each process has read for itself."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from distcore.backend import Training
from distcore.backend.examples import parcels_of_shares
from distcore.comm.group import first_difference
from distcore.errors import ArgumentError
from distcore.runtime.training.batches import Batch, own_rows, resized_list
from distcore.tensors import parcels
from distcore.tensors.examples import is_per_rank


class Share:
    """One process's rows of a step, and what it tells the others about them."""

    def __init__(self, training: Training, batch: Batch | None) -> None:
        self._training = training
        self._batch = batch
        self._firsts = training.first_ranks()
        self._parcel: np.ndarray | None = None
        self.note: dict[str, Any] = {}
        if batch is None or len(self._firsts) == 1:
            return
        if len(set(self._firsts)) < len(self._firsts):
            self.note["values"] = training.digest(batch.arrays | batch.lists)
        if not training.batches_look_whole or is_per_rank():
            return
        self.note["form"] = (
            {path: f"rows of shape {tuple(each.shape[1:])}" for path, each in batch.arrays.items()}
            | dict.fromkeys(batch.lists, "a list")
            | {path: f"a value with digest {training.digest(v):x}" for path, v in batch.rest.items()}
        )
        if batch.lists:
            try:
                self._parcel = parcels.pack(training.ops, batch.lists)
                self.note["size"] = len(self._parcel)
            except parcels.Unsendable as error:
                self.note["error"] = str(error)

    def check(self, notes: Sequence[Mapping[str, Any]]) -> None:
        """Raise unless all ranks' rows fit together."""
        for rank, (note, first) in enumerate(zip(notes, self._firsts, strict=True)):
            if note.get("values") != notes[first].get("values"):
                raise ArgumentError(
                    f"shard_batches: rank {first} and rank {rank} hold the same rows, and loaded "
                    "different values. Seed the source's own generators alike on them."
                )
            if "error" in note:
                raise ArgumentError(
                    f"shard_batches: every rank gets the batch's lists whole, and {note['error']}. List "
                    "tensors, arrays, numbers or strings, or pass global batches."
                )
        forms = [note.get("form", {}) for note in notes]
        if found := first_difference(forms):
            path, rank = found
            raise ArgumentError(
                f"shard_batches: {path} is {forms[0].get(path, 'missing')} on rank 0 and "
                f"{forms[rank].get(path, 'missing')} on rank {rank}, so they make no global batch. Pad rows "
                "to a fixed length and give values per row, or pass global batches."
            )

    def whole_lists(self, notes: Sequence[Mapping[str, Any]], rows: int) -> dict[str, list[Any]]:
        """Return the lists of a global batch with so many rows. Entries that are not needed are None."""
        training = self._training
        parts = {training.network.rank: self._batch.lists if self._batch else {}}
        if self._parcel is not None:
            arrived = parcels_of_shares(training, self._parcel, [note["size"] for note in notes])
            parts = {rank: parcels.unpack(training.ops, parcel) for rank, parcel in arrived.items()}
        lists: dict[str, list[Any]] = {}
        for rank, part in parts.items():
            places = own_rows(training, rows, rank)
            for path, entries in part.items():
                whole = lists.setdefault(path, [None] * rows)
                for place, entry in zip(places, resized_list(entries, len(places)), strict=True):
                    whole[place] = entry
        return lists
