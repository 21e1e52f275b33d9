"""Models of random bf16 numbers, which any process can make again to check what it loaded."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

Shape = tuple[int, ...]
Block = tuple[Shape, ...]
Tensors = dict[str, torch.Tensor]

# The shapes of Llama 3 8B.
EMBEDDING: Block = ((128256, 4096),)
ATTENTION: Block = ((4096,), (4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096))
LAYER: Block = (*ATTENTION, (4096,), (14336, 4096), (14336, 4096), (4096, 14336))


@dataclass(frozen=True)
class Model:
    """Tensors are made and checked a block at a time, which keeps many small ones cheap."""

    folder: Path
    blocks: tuple[Block, ...]
    is_compressed: bool = False

    def compressed(self) -> "Model":
        """The same tensors, in a folder beside this one."""
        return Model(self.folder.with_name(f"{self.folder.name}-compressed"), self.blocks, True)

    @property
    def suffix(self) -> str:
        return ".hrz" if self.is_compressed else ".safetensors"

    @property
    def size(self) -> int:
        return sum(2 * math.prod(shape) for block in self.blocks for shape in block)

    @property
    def count(self) -> int:
        return sum(map(len, self.blocks))

    @property
    def files(self) -> list[str]:
        return sorted(map(str, self.folder.glob(f"*{self.suffix}")))

    def shapes(self, index: int) -> dict[str, Shape]:
        return {f"model.layers.{index}.{i}.weight": s for i, s in enumerate(self.blocks[index])}

    def _contents(self, device: str) -> Iterator[tuple[dict[str, Shape], torch.Tensor]]:
        for index, block in enumerate(self.blocks):
            generator = torch.Generator(device).manual_seed(index)
            values = torch.empty(sum(map(math.prod, block)), dtype=torch.bfloat16, device=device)
            yield self.shapes(index), values.normal_(generator=generator)

    def each_tensor(self, device: str) -> Iterator[tuple[str, torch.Tensor]]:
        for shapes, values in self._contents(device):
            parts = values.split_with_sizes([math.prod(shape) for shape in shapes.values()])
            for (name, shape), part in zip(shapes.items(), parts, strict=True):
                yield name, part.view(shape).clone()

    def tensors(self, device: str) -> Tensors:
        return dict(self.each_tensor(device))

    def zeros(self, device: str) -> Tensors:
        return {
            name: torch.zeros(shape, dtype=torch.bfloat16, device=device)
            for index in range(len(self.blocks))
            for name, shape in self.shapes(index).items()
        }

    def check(self, tensors: Mapping[str, torch.Tensor], device: str, dtype: torch.dtype) -> None:
        if len(tensors) != self.count:
            raise ValueError(f"{len(tensors)} tensors are not the whole model")
        for shapes, values in self._contents(device):
            for name, shape in shapes.items():
                if (tensors[name].shape, tensors[name].dtype) != (shape, dtype):
                    raise ValueError(f"{name} has the wrong shape or type")
            loaded = torch.cat([tensors[name].flatten() for name in shapes])
            if not torch.equal(loaded.view(torch.int16), values.to(dtype).view(torch.int16)):
                raise ValueError(f"wrong bytes in the block of {next(iter(shapes))}")


def transformer(folder: Path, layers: int, embeddings: int, scale: float) -> Model:
    blocks = (EMBEDDING,) * embeddings + (LAYER,) * layers
    scaled = (tuple((math.ceil(s[0] * scale), *s[1:]) for s in block) for block in blocks)
    return Model(folder, tuple(scaled))


def uniform(folder: Path, count: int, tensor_size: int, scale: float) -> Model:
    block = ((tensor_size // 2,),) * math.ceil(1000 * scale)
    return Model(folder, (block,) * (count // 1000))
