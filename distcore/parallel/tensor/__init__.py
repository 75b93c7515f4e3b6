"""Tensor parallelism: devices compute on their own parts of a layer, with the same rows.

An ``out`` rule makes a layer column-parallel, and an ``in`` rule row-parallel.
"""

from collections.abc import Collection, Sequence

import attrs

from distcore.parallel.keys import Key, Settings
from distcore.parallel.layout import Layout
from distcore.parallel.technique import Technique
from distcore.parallel.tensor.rules import read_rules, write_rules
from distcore.parallel.tensor.specs import specs_by_rules
from distcore.parameters import Parameter


class TensorParallel(Technique):
    name = "tensor"
    keys = (Key("rules", read_rules, write_rules, is_table=True, splits_model=True),)

    def reserved_axes(self, settings: Settings) -> Collection[str]:
        return {axis for rule in settings.get("rules", ()) for axis in rule.axes}

    def lay_out(self, parameters: Sequence[Parameter], layout: Layout) -> Layout:
        if "rules" not in layout.settings:
            return layout
        specs = specs_by_rules(layout.settings["rules"], parameters, layout.mesh, layout.batch_axes)
        return attrs.evolve(layout, specs=specs)

    def axes(self, layout: Layout) -> Collection[str]:
        return layout.split_axes - set(layout.batch_axes)

    def is_used(self, layout: Layout) -> bool:
        return bool(layout.axes(self.name))
