"""The weights that move together, and the reads that bring them."""

from collections.abc import Sequence

import torch

from headrace import _core
from headrace.torch._offload.weights import Weight, dtype_of


def aligned(size: int, device: torch.device) -> int:
    """As PyTorch's allocators align. Libraries choose their kernels by that, and so their bits."""
    alignment = 512 if device.type == "cuda" else 64
    return -(-size // alignment) * alignment


class Layer:
    """One module's own weights, laid out in one run of memory. Its reads are planned once."""

    def __init__(self, model: _core.Model, weights: Sequence[Weight], device: torch.device) -> None:
        self.name = weights[0].name.rpartition(".")[0]
        self.offsets: dict[str, int] = {}
        """Of each weight, in bytes."""
        self.size = 0
        self._selection = _core.Selection(model)
        self._read_offsets: list[int] = []
        self._read_strides: list[list[int]] = []
        for weight in weights:
            self._add_reads(weight)
            self.offsets[weight.name] = self.size
            self.size += aligned(weight.tensor.nbytes, device)

        self.stored_names = list({part.name: None for weight in weights for part in weight.parts})
        specs = [model.at(name) for name in self.stored_names]
        self.stored_bytes = sum(spec.compressed_bytes or spec.nbytes for spec in specs)

    def reads_into(self, address: int) -> _core.Selection:
        """It is valid until the next call."""
        self._selection.set_memory([address + it for it in self._read_offsets], self._read_strides)
        return self._selection

    def close(self) -> None:
        """Lets go of the files, which a weight that outlives its module would keep open."""
        del self._selection

    def _add_reads(self, weight: Weight) -> None:
        layout = weight.layout()
        for part in weight.parts:
            self._selection.add(part.name, part.slices, dtype_of(layout))
            view = part.view_in(layout)
            self._read_offsets.append(self.size + view.storage_offset() * layout.itemsize)
            self._read_strides.append([] if view.is_contiguous() else list(view.stride()))
