"""A runtime's batches: the groups of ranks that share them, and making them look whole."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from distcore.allreduce import Peers
from distcore.backend import Training, calling_line, is_comparison_due
from distcore.sharding import Mesh
from distcore_torch import _private, patches
from distcore_torch.models.hooks import GradientHooks
from distcore_torch.models.replicas import COMPARED_EVERY
from distcore_torch.models.slots import SLOTS
from distcore_torch.rows import compiling, counts, functions, leaves, objects, rules
from distcore_torch.rows.calls import found_in
from distcore_torch.rows.comparison import Comparison
from distcore_torch.rows.group import RowGroup
from distcore_torch.rows.ownership import Ownership
from distcore_torch.rows.scalars import FLOATS
from distcore_torch.rows.scope import now
from distcore_torch.rows.tensor import Rows, dispatch, rows_in
from distcore_torch.rows.total import Total

BatchAxes = tuple[Mesh, tuple[str, ...]] | None
"""The axes that split a batch. None is plain data parallelism."""


class Batches:
    """Makes the groups of ranks that share a batch, and the `Rows` tensors."""

    def __init__(self, training: Training, on_backward: Callable[[], None]) -> None:
        """`on_backward` is called whenever a backward pass goes through an exchange."""
        _patch_checkpoints()
        self.training = training
        self._network = training.network
        self._on_backward = on_backward
        self._groups: dict[Peers, RowGroup] = {}
        self._hook: Any = None
        self._steps: weakref.WeakKeyDictionary[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()

    def group(self, axes: BatchAxes) -> RowGroup:
        """Return the ranks among which batches are split so."""
        network = self._network
        peers = network.world() if axes is None else network.along(*axes)
        if peers not in self._groups:
            if axes is None:
                copies = network.peers(tuple((rank,) for rank in range(network.world_size)))
            else:
                copies = network.along(axes[0], [axis for axis in axes[0].axis_names if axis not in axes[1]])
            self._groups[peers] = RowGroup.latest = RowGroup(
                peers, copies, network.world(), self._on_backward
            )
            for group in self._groups.values():
                group.has_other_layouts = len(self._groups) > 1
            self._hook = self._hook or register_optimizer_step_pre_hook(self._before_step)
            _install_patches()
        return self._groups[peers]

    def looking_whole(self, own: Tensor, axes: BatchAxes, is_slice: bool) -> Tensor:
        """Return the batch of which each rank has an equal share: a slice of one tensor, or its own."""
        if self._network.world_size == 1 or now.local or not own.ndim:
            return own
        group = RowGroup.latest = self.group(axes)
        group.batches_split += 1
        self._compare_operands()
        (leaves.adopt if is_slice else leaves.scale_gradient)(own, group)
        return Rows.of(own, 0, Ownership.even(group, len(own) * group.size))

    def are_common(self, group: RowGroup, tensors: list[Tensor]) -> bool:
        """Whether all ranks have the same tensors. If so, they get the same generators too."""
        values = [each.detach() for each in tensors if type(each) in (Tensor, Total) and _is_dense(each)]
        with _private.unseen():
            is_common = not group.peers.poll("comparing a model's input", self.training.digest(values))
        if is_common:
            self.training.align_generators()
        return is_common

    def take_comparison(self, peers: Peers) -> Comparison:
        """Return what the batches of these ranks have yet to compare, and leave that to the caller."""
        return self._groups[peers].take_comparison() if peers in self._groups else Comparison()

    def close(self) -> None:
        for group in self._groups.values():
            group.is_closed = True
        if self._hook is not None:
            self._hook.remove()

    @_private.untraced
    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Have the settings of an optimizer of distributed parameters compared in the next exchange of rows.

        A step may have none. Replicas would then be found to differ, but shards have nothing to differ from,
        so their optimizer also makes an exchange of its own, after 1, 2, 4 ... steps and routinely.
        """
        self._compare_operands()
        held = [p for group in optimizer.param_groups for p in group["params"]]
        first = next((p for p in held if hasattr(p, "stored") or (p in SLOTS and not now.local)), None)
        if first is None:
            return
        stored, slot = getattr(first, "stored", None), SLOTS.get(first)
        if (group := self._groups.get(stored.batch if stored else slot.reducer.peers)) is None:
            return  # The model is another runtime's.
        if group.batches_split:
            self._note_step(held, stored.path if stored else slot.number)
        step = self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        is_due = is_comparison_due(step, COMPARED_EVERY)
        settings = _settings(optimizer, with_devices=is_due)
        # Ranks may each optimize other parameters. Only those of one reducer agree on a slot's position.
        name = slot.position if slot and group.copies.size == 1 else tuple(first.shape)
        group.operands.note_scalars({calling_line(): settings}, str(name))
        if is_due and stored and _private.backward_id() < 0:
            group.operands.compare_scalars()

    def _note_step(self, held: list[Tensor], first: object) -> None:
        """Have the next batch, a save or closing find a rank that has left a step out, or altered it."""
        has_met_used, GradientHooks.has_met_used = GradientHooks.has_met_used, False
        with _private.unseen():
            frozen = sum(not parameter.requires_grad for parameter in held)
        label = (
            f"The optimizer's step at {calling_line()}, or which gradients were cleared or parameters frozen "
            "before it,"
        )
        self._network.last_steps.recent[f"step {first} {len(held)}"] = label, 1 + has_met_used + 2 * frozen, 0

    @_private.untraced
    def _compare_operands(self) -> None:
        for group in () if now.local else self._groups.values():
            group.end_step()
            group.operands.compare()


def _settings(optimizer: torch.optim.Optimizer, with_devices: bool) -> list[float]:
    """Return the numbers in `param_groups`. Reading one on an accelerator waits for it."""
    values = [
        group[name] for group in optimizer.param_groups for name in sorted(group.keys() - {"params"}, key=str)
    ]
    with _private.unseen(), torch.no_grad():
        return [
            float(each)
            for each in found_in(values, (int, *FLOATS, Tensor, Total), [])
            if not isinstance(each, Tensor) or (each.numel() == 1 and (each.is_cpu or with_devices))
        ]


def with_padding(value: Any, real: np.ndarray) -> Any:
    """Return a batch that knows which of its rows are padding."""
    if type(value) is not Rows:
        return value
    return Rows.of(value.part, 0, value.owners.padded(real)).with_history(value.history)


@functools.cache
def _patch_checkpoints() -> None:
    patches.CHECKPOINT.install(lambda native: functools.partial(functions.start_checkpoint, native))
    patches.REENTRANT_CHECKPOINT.install(
        lambda native: staticmethod(functools.partial(functions.start_reentrant_checkpoint, native))
    )


@functools.cache
def _install_patches() -> None:
    patches.TENSOR_CLASS.find()
    patches.FUNCTION_APPLY.install(lambda _: classmethod(functions.apply_function))
    patches.BACKWARD_HOOKS.install(lambda native: functools.partialmethod(functions.apply_hooks, native))
    patches.SAVE.install(lambda native: functools.partial(_save, native))
    for patch in patches.SCRIPT_CALLS:
        patch.install(_gathering_rows)
    patches.ALL_REDUCE.install(rules.collectives.refusing_totals)
    patches.REDUCE.install(rules.collectives.refusing_totals)
    patches.GATHER_OBJECT.install(rules.collectives.refusing_rows)
    compiling.install_patch()
    counts.teach_yaml()


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _gathering_rows(native: Callable[..., Any]) -> Callable[..., Any]:
    @_private.uncompiled
    def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(native, script)
        return dispatch(run, args, kwargs) if rows_in((args, kwargs)) else run(*args, **kwargs)

    return call


def _save(native: Callable[..., Any], value: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Save a batch's sizes as plain ones. By default ``torch.load`` refuses any subclass of a number."""
    changes: Any = dict.fromkeys(objects.search(value, counts.KINDS), counts.number)
    return native(objects.replace(value, changes, in_place=False), *args, **kwargs)
