"""Modules, tensors and generators in checkpoints. Tensors are loaded in place."""

from collections.abc import Mapping
from typing import Any

import attrs
import ml_dtypes
import numpy as np
import torch
from torch import nn

from distcore import ArgumentError
from distcore.backend import Tiling
from distcore.backend.checkpoints import Cell, Checkpoints, Dims, Node, Opaque, Parts, window
from distcore.tensors import Tensor
from distcore_torch._private import arrived, plain_path, set_workers_running, shard_of
from distcore_torch.input.generators import draws_of, wrap
from distcore_torch.models.extra_state import Extras, may_resize
from distcore_torch.models.optimizer_state import open_optimizer
from distcore_torch.models.parameters import TRANSPOSED, weight_dims
from distcore_torch.pretrained.translator import translators
from distcore_torch.sharding import TorchSharding


class TorchCheckpoints(Checkpoints):
    sharding: TorchSharding

    def open(self, node: Any) -> Node | None:
        if isinstance(node, torch.Tensor):
            # An expanded tensor has no memory for distinct values.
            is_expanded = node.layout is torch.strided and 0 in node.stride() and not node.is_contiguous()
            return self._cell(node.clone() if is_expanded else node)
        if isinstance(node, nn.Module):
            return self._module(node)
        if isinstance(node, torch.optim.Optimizer):
            return open_optimizer(node, self._cell)
        return _generator(node) if isinstance(node, torch.Generator) else None

    def translators(self, node: Any) -> Mapping[str, Any]:
        return translators(node)

    @classmethod
    def generators(cls) -> Mapping[str, Opaque]:
        found = dict(cls.shuffling_generators())
        if torch.cuda.is_initialized():
            found["torch_cuda"] = _generator(torch.cuda.default_generators[torch.cuda.current_device()])
        return found

    @classmethod
    def shuffling_generators(cls) -> Mapping[str, Opaque]:
        return {"torch": _generator(torch.default_generator)}

    @classmethod
    def generators_of(cls, source: Any) -> Mapping[str, Opaque]:
        batches = getattr(source, "batch_sampler", None)
        owners = {"loader": source, "sampler": getattr(batches, "sampler", batches)}
        found = {name: getattr(owner, "generator", None) for name, owner in owners.items()}
        return {
            name: _generator(each)
            for name, each in found.items()
            if isinstance(each, torch.Generator) and each is not torch.default_generator
        }

    @classmethod
    def draws_of(cls, source: Any) -> Opaque | None:
        return draws_of(source) if isinstance(source, torch.utils.data.DataLoader) else None

    @classmethod
    def prepare_pass(cls, source: Any, number: int) -> bool:
        # A loader draws its workers' seed when it starts them: with persistent ones, only in its first pass.
        if is_kept := isinstance(source, torch.utils.data.DataLoader) and source.persistent_workers:
            set_workers_running(source, number > 0)
        return is_kept and number > 0

    def unpack(self, value: Any) -> tuple[Tensor, Tiling | None]:
        with torch.no_grad():
            return super().unpack(value)

    def shards(self, native: Tensor, tiling: Tiling | None) -> list[Tensor]:
        return [self.ops.operand(arrived(shard_of(native)))]

    def host(self, shard: Tensor) -> np.ndarray:
        # Through integers, which also serves complex numbers and 8-bit floats.
        bits = self.ops.view(_as_integers(shard.cpu()))
        return bits.view(getattr(ml_dtypes, name := self.ops.dtype(shard), name))

    def upload(self, shard: Tensor, array: np.ndarray) -> None:
        self.ops.write(_as_integers(shard), torch.from_numpy(array.view(f"i{array.itemsize}")))

    def _cell(self, tensor: torch.Tensor) -> Cell:
        if nn.parameter.is_lazy(tensor) or shard_of(tensor).is_meta:
            raise ArgumentError(
                "it has a tensor without memory. Run a lazy module once, or call to_empty on a meta module"
            )
        if tensor.layout is not torch.strided:
            return Cell(tensor.to_dense, lambda dense: dense.to_sparse(layout=tensor.layout), id(tensor))

        if tensor.dtype is torch.float4_e2m1fn_x2:  # NumPy has no such pairs, so they count as bytes.
            return attrs.evolve(self._cell(tensor.detach().view(torch.uint8)), put=lambda _: tensor)

        if tensor.is_conj() or tensor.is_neg():
            resolved = tensor.detach().clone()
            return Cell(lambda: resolved, lambda _: (tensor.detach().copy_(resolved), tensor)[1], None, True)

        def put(written: torch.Tensor) -> torch.Tensor:
            # A layout that no spec expresses has been loaded into a stand-in.
            if shard_of(written).data_ptr() != shard_of(tensor).data_ptr() or (
                getattr(written, "placements", None) != getattr(tensor, "placements", None)
            ):
                self._adopt(tensor, written)
            torch.autograd.graph.increment_version(tensor)
            return tensor

        # By memory, since `state_dict` gives a new tensor for each name of a parameter.
        has_memory = not self.ops.is_global(tensor) and tensor.numel()
        identity = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) if has_memory else None
        return Cell(lambda: tensor, put, identity or id(tensor), in_place=True)

    @torch.no_grad()
    def _adopt(self, tensor: Any, written: torch.Tensor) -> None:
        local = shard_of(tensor).copy_(shard_of(self.sharding.dtensors.like(written, tensor)))
        places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
        if any(each.is_partial("sum") and index for each, index in places):
            local.zero_()

    def _module(self, model: nn.Module) -> Parts:
        state = model.state_dict(keep_vars=True)
        own = set(map(id, (*model.parameters(), *model.buffers())))
        layers = dict(model.named_modules(remove_duplicate=False))
        children: dict[str, Any] = {}
        extras = Extras(model, state)
        for key, value in state.items():
            path = plain_path(key)
            if id(value) in own:
                owner, _, name = key.rpartition(".")
                layer = layers.get(owner)
                children[path] = attrs.evolve(
                    self._cell(value),
                    dims=_dims(layer, name, value.ndim),
                    flipped=name == "weight" and isinstance(layer, TRANSPOSED),
                    local=name == "num_batches_tracked",
                    any_shape=extras.buffer(key, value) if may_resize(layer, value) else None,
                )
            else:  # Extra state, or what a hook has computed, which only the module can take back.
                children[path] = extras.value(key, value)
        return Parts(children, lambda _: model, extras.settle)


def _as_integers(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))


def _dims(layer: nn.Module | None, name: str, ndim: int) -> Dims | None:
    if isinstance(layer, nn.MultiheadAttention) and name.endswith("_proj_weight"):
        return "out", "in"
    order = weight_dims(layer) if name == "weight" else None
    return order and (*order, *window(ndim - 2))


def _generator(generator: torch.Generator) -> Opaque:
    wrapped, kind = wrap(generator), f"torch.Generator({generator.device.type})"
    return Opaque(wrapped.get, wrapped.put, kind, random=True, local=True)
