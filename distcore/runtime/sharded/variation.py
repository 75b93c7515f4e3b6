"""Finding the axes along which each result of a traced manual function may differ between devices.

The inputs, and the operands and results of collectives, get labels. Those stay in the recorded program, also
within its loops and inner functions, and say what a collective does however it is carried out.
"""

import collections
import itertools
import re
from collections.abc import Collection, Hashable, Sequence

from distcore.backend.sharding import Flow, Region
from distcore.collectives.operands import Operands
from distcore.sharding import Mesh
from distcore.tensors import Tensor

_OPERAND = re.compile(r"distcore_operand_(\d+)")
_RESULT = re.compile(r"distcore_result_(\d+)_(\d+)_(\d+)")
"""Its operand's number, and masks of the axes along which it comes to differ, and comes to be equal."""
_NO_OPERAND = 0
_numbers = itertools.count(1)
"""For the whole process, since a framework may use one trace of an inner function in many programs."""


class Variation:
    """Labels the values of one trace, and then reads the program."""

    def __init__(self, region: Region, mesh: Mesh) -> None:
        self._region = region
        self._bits = {axis: 1 << place for place, axis in enumerate(mesh.axis_names)}
        self._latest: list[int] = []
        """The numbers of the latest collective's operands."""

    def differing(self, tensor: Tensor, axes: Collection[str]) -> Tensor:
        """Label a value that differs along these axes, and no others."""
        return self._region.label(tensor, f"distcore_result_{_NO_OPERAND}_{self._mask(axes)}_0")

    def equal(self, tensor: Tensor, axes: Collection[str]) -> Tensor:
        """Label a value that is equal along these axes, and may differ along any other."""
        return self._region.label(tensor, f"distcore_result_{next(_numbers)}_0_{self._mask(axes)}")

    def follow(self, operands: Operands, axes: Collection[str], makes_equal: bool) -> None:
        """Label a collective's operands and its results, which along other axes are like their operands."""
        label, mask = self._region.label, self._mask(axes)
        numbers = self._latest = [next(_numbers) for _ in operands.tensors]
        effect = f"0_{mask}" if makes_equal else f"{mask}_0"
        pairs = zip(operands.tensors, numbers, strict=True)
        operands.tensors = [label(tensor, f"distcore_operand_{number}") for tensor, number in pairs]
        operands.finish = lambda place, result: label(result, f"distcore_result_{numbers[place]}_{effect}")

    def weighing(self, weight: Tensor) -> Tensor:
        """Label a value on which all results of the latest collective depend."""
        for number in self._latest:
            weight = self._region.label(weight, f"distcore_operand_{number}")
        return weight

    def of(self, results: Sequence[Tensor]) -> list[set[str]] | None:
        """Return the axes along which each result may differ, or None if the framework shows no program."""
        if (program := self._region.dataflow(results)) is None:
            return None
        keys, flows = program
        masks = self._spread([self._read(flow) for flow in flows])
        return [{axis for axis, bit in self._bits.items() if masks[key] & bit} for key in keys]

    def _read(self, flow: Flow) -> Flow:
        """Spell out what a label means. A result comes straight from its operand's number."""
        if found := _OPERAND.match(flow.label):
            return flow._replace(outputs=[*flow.outputs, int(found[1])])
        if found := _RESULT.match(flow.label):
            number, *masks = map(int, found.groups())
            differs, equal = ([axis for axis, bit in self._bits.items() if mask & bit] for mask in masks)
            return Flow([] if number == _NO_OPERAND else [number], flow.outputs, differs, equal)
        return flow

    def _spread(self, flows: Sequence[Flow]) -> dict[Hashable, int]:
        """Return a mask of axes for each value. A number whose operand has no label may differ along all."""
        masks: dict[Hashable, int] = collections.defaultdict(int)
        made = {key for flow in flows for key in flow.outputs}
        readers = collections.defaultdict(list)
        for flow in flows:
            for key in flow.inputs:
                readers[key].append(flow)
                if isinstance(key, int) and key not in made:
                    masks[key] = self._mask(self._bits)
        pending = collections.deque(flows)
        while pending:
            flow = pending.popleft()
            mask = self._mask(flow.differs)
            for key in flow.inputs:
                mask |= masks[key]
            mask &= ~self._mask(flow.equal)
            for key in flow.outputs:
                if mask & ~masks[key]:
                    masks[key] |= mask
                    pending += readers[key]
        return masks

    def _mask(self, axes: Collection[str]) -> int:
        return sum(bit for axis, bit in self._bits.items() if axis in axes)
