"""Loading and exporting as `from_pretrained` and `save_pretrained` do, by the library's own tables."""

import collections
import copy
import functools
import importlib
import sys
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from distcore import CheckpointError
from distcore.checkpoint.translators import Origin, Source, Translator
from distcore_torch._private import plain_path
from distcore_torch.pretrained.tracing import lazily

_LOADING = "transformers.core_model_loading"


def translators(model: Any) -> dict[str, Translator]:
    """Return a translator for each outermost model of transformers 5 in a module."""
    if _LOADING not in sys.modules or not isinstance(model, nn.Module):
        return {}
    return {
        plain_path(f"{path}.x")[:-2].lstrip("."): Pretrained(each) for path, each in _outermost(model, "")
    }


def _outermost(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, importlib.import_module("transformers").PreTrainedModel):
        yield path, module
        return
    for name, child in module.named_children():
        yield from _outermost(child, f"{path}.{name}".lstrip("."))


class Pretrained(Translator):
    """One model of transformers."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._library: Any = sys.modules[_LOADING]
        self._state = {plain_path(key): value for key, value in model.state_dict(keep_vars=True).items()}

    def from_files(self, tensors: Mapping[str, Source], origin: Origin) -> Mapping[str, Source]:
        if origin.format == "Keras":
            return tensors
        if (origin.config or {}).get("quantization_config") and not self._is_quantized:
            raise CheckpointError(
                f"{origin.path} is quantized and the model is not, so its numbers are not the weights. "
                "Load it with from_pretrained, or give the model that it was made from."
            )
        try:
            found: Mapping[str, Source] = lazily(self._convert, tensors)
        except (ValueError, RuntimeError, LookupError, AttributeError) as error:
            raise CheckpointError(
                f"{origin.path} does not fit {type(self._model).__name__}, so nothing was loaded. Its "
                f"tensors cannot be converted as from_pretrained does: {error}. Build the model from its "
                "config.json."
            ) from error
        # A state_dict() has the model's layouts, even under a name whose tensor from_pretrained converts.
        if origin.config is None and self._fitting(found) <= self._fitting(tensors):
            found = tensors
        kept = self._without_excuse(unexpected=found.keys() - self._state.keys()).unexpected_keys
        kept -= self._buffers
        return {name: source for name, source in found.items() if name in self._state or name in kept}

    def is_optional(self, name: str) -> bool:
        return name in self._optional

    def to_files(self, tensors: Mapping[str, Source]) -> Mapping[str, Source]:
        left_out = set(self._model._keys_to_ignore_on_save or ())
        for tied, original in self._model.get_expanded_tied_weights_keys(all_submodels=True).items():
            if tied != original and tied in self._state and self._state[tied] is self._state.get(original):
                left_out.add(tied)
        kept = {name: source for name, source in tensors.items() if name not in left_out}
        return lazily(functools.partial(self._library.revert_weight_conversion, self._model), kept)

    def documents(self, dtype: str | None) -> Mapping[str, bytes]:
        model, config = self._model, copy.deepcopy(self._model.config)
        config.dtype = dtype or str(model.dtype).removeprefix("torch.")
        config.architectures = [type(model).__name__.removeprefix("FSDP")]
        found = {"config.json": config}
        if model.can_generate() and model.generation_config is not None:
            found["generation_config.json"] = model.generation_config
        return {name: each.to_json_string().encode() for name, each in found.items()}

    @property
    def _is_quantized(self) -> bool:
        return getattr(self._model, "hf_quantizer", None) is not None

    @functools.cached_property
    def _optional(self) -> set[str]:
        needed = self._without_excuse(missing=set(self._state)).missing_keys
        unsaved = self._model._keys_to_ignore_on_save or ()
        return self._state.keys() - needed | set(unsaved)

    def _without_excuse(self, missing: Any = (), unexpected: Any = ()) -> Any:
        """Return the missing and the unexpected keys that `from_pretrained` would report."""
        keys = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
        self._model._adjust_missing_and_unexpected_keys(keys)
        return keys

    def _fitting(self, tensors: Mapping[str, Source]) -> int:
        return sum(getattr(self._state.get(name), "shape", None) == x.shape for name, x in tensors.items())

    def _convert(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return saved tensors as the model has them. What it lacks keeps its name."""
        library, model, state = self._library, self._model, self._state
        steps = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
        renamings = [step for step in steps if isinstance(step, library.WeightRenaming)]
        converters = [step for step in steps if isinstance(step, library.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        found, groups = collections.defaultdict(list), {}
        for key in sorted(tensors, key=library.dot_natural_key):
            name, pattern = library.rename_source_key(
                key, renamings, converters, model.base_model_prefix, state
            )
            if name not in state and key in state:
                name, pattern = library.rename_source_key(key, [], [], model.base_model_prefix, state)
            if name not in state:
                is_stale = not self._without_excuse(unexpected=[name]).unexpected_keys
                found[name if is_stale else self._buffer_named(name) or key].append(tensors[key])
            elif pattern is None:
                found[name].append(tensors[key])
            else:
                if name not in groups:
                    groups[name] = copy.deepcopy(by_pattern[pattern])
                groups[name].add_tensor(name, key, pattern, tensors[key])
        for first, group in groups.items():
            for name, value in group.convert(first, model=model, config=model.config).items():
                found[name].append(value[0] if isinstance(value, list) else value)
        # Where several keys give one name, the library takes the first.
        return {name: values[0] for name, values in found.items()}

    def _buffer_named(self, name: str) -> str | None:
        """Return the model's name for a buffer that it computes itself, and that older versions saved."""
        prefix = f"{self._model.base_model_prefix}."
        return next((x for x in (name, prefix + name, name.removeprefix(prefix)) if x in self._buffers), None)

    @functools.cached_property
    def _buffers(self) -> set[str]:
        return {plain_path(name) for name, _ in self._model.named_buffers(remove_duplicate=False)}
