"""Tensors that one process saves in parts, with torch.distributed.checkpoint."""

import itertools

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType


class InParts(torch.Tensor):
    """Offers the planner parts of itself, as the ranks of a job do together."""

    def __create_write_items__(self, name, _):
        properties = TensorProperties(self.dtype)
        return [
            WriteItem(
                MetadataIndex(name, offset),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(
                    dcp.ChunkStorageMetadata(torch.Size(offset), part.shape), properties, self.shape
                ),
            )
            for offset, part in self.parts.items()
        ]

    def __get_tensor_shard__(self, index):
        return self.parts[tuple(index.offset)]


def in_parts(tensor, *cuts):
    """`cuts` has the inner borders for each axis."""
    cut = tensor.as_subclass(InParts)
    ranges = [
        itertools.pairwise([0, *inner, size])
        for inner, size in zip(cuts, tensor.shape, strict=True)
    ]
    cut.parts = {
        tuple(start for start, _ in box): tensor[tuple(slice(*it) for it in box)].clone()
        for box in itertools.product(*ranges)
    }
    return cut
