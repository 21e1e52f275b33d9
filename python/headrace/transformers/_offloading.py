"""`from_pretrained` under a memory limit.

transformers builds the model from tensors that only record, so its own code does the renaming,
fusing and tying. What they have recorded then says how to read each weight.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from headrace import _core
from headrace._errors import UnsupportedError
from headrace._models.loader import LoadOptions
from headrace._models.model import PendingLoad, Read
from headrace._models.plan import plan_reads
from headrace._patch.lazy_tensor import LazyTensor
from headrace.torch._offload.offload import Limits, Offload, open_model
from headrace.torch._offload.operators import instances_in, map_instances, written_by
from headrace.torch._offload.weights import Part, weights_of
from headrace.transformers._recording import RecordedTensor

_OPTIONS = LoadOptions(casting="unsafe")
"""As PyTorch casts."""


class Recording:
    """One call. A weight that transformers must compute is made on the host, and never streams."""

    def __init__(self, name: str, limits: Limits) -> None:
        self._name = name
        self._limits = limits
        self._models: dict[str, _core.Model] = {}
        self._computed: dict[Any, int] = {}
        self._refusal: UnsupportedError | None = None

    def record(self, lazy: object) -> torch.Tensor:
        """What transformers gets for a stored tensor."""
        if not isinstance(lazy, LazyTensor):
            self.refuse("transformers takes a stored tensor apart before it places it")
        if self._models.setdefault(lazy.name, lazy.model) is not lazy.model:
            self.refuse(f"two of its files have the tensor {lazy.name!r}")
        if not lazy.is_cast_alike:
            self._count({lazy.name: lazy.nbytes}, f"the cast of {lazy.name!r} to {lazy.dtype}")
            return lazy.real()
        parts = [Part.whole(lazy.name, lazy.shape)]
        return RecordedTensor(lazy.shape, lazy.dtype, parts, self._compute)

    @contextmanager
    def raising_refusals(self) -> Iterator[None]:
        """transformers catches the errors of a conversion, and raises a report of its own."""
        try:
            with torch.inference_mode(mode=False):
                yield
        except Exception:
            if self._refusal is None:
                raise
        if self._refusal:
            raise self._refusal

    def offload(self, module: torch.nn.Module) -> Offload:
        weights = weights_of(module)
        for weight in weights:
            if isinstance(weight.tensor, RecordedTensor):
                weight.parts = weight.tensor.parts
        if not any(weight.parts for weight in weights):
            self.refuse("transformers has taken none of its weights as they are stored")
        files = {file: None for model in set(self._models.values()) for file in model.files()}
        model = open_model(sorted(map(os.fsdecode, files)))
        result = Offload(module, weights, model, self._limits, _OPTIONS)
        for weight in weights:  # Or transformers could initialise it when it loads an adapter.
            weight.tensor._is_hf_initialized = True
        return result

    def refuse(self, reason: str) -> NoReturn:
        self._refusal = self._refusal or UnsupportedError(
            f"cannot run {self._name!r} under a memory_limit: {reason}."
        )
        raise self._refusal

    def _compute(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Does on the host what could not be recorded."""
        recorded = instances_in((args, kwargs), RecordedTensor)
        what = f"{op.overloadpacket.__name__}() on {recorded[0].parts[0].name!r}"
        if written_by(op, args, kwargs, RecordedTensor):
            self.refuse(f"transformers changes a stored tensor in place, by {what}")
        if op is not torch.ops.aten.equal.default:  # That leaves no tensor behind.
            self._count({each.parts: each.nbytes for each in recorded}, what)
        args, kwargs = map_instances(self._read, (args, kwargs), RecordedTensor)
        return op(*args, **kwargs)

    def _count(self, sizes: dict[Any, int], what: str) -> None:
        """The refusal comes before the host's memory is full."""
        self._computed |= sizes
        if sum(self._computed.values()) > self._limits.memory:
            self.refuse(
                f"transformers computes weights from the stored tensors, as by {what}. Those "
                "cannot stream, and are more than the limit"
            )

    def _read(self, tensor: RecordedTensor) -> torch.Tensor:
        result = torch.empty(tensor.shape, dtype=tensor.dtype)
        for part in tensor.parts:
            model = self._models[part.name]
            read = Read(part.name, index=part.slices, into=part.view_in(result))
            PendingLoad(model, plan_reads(model, [read], _OPTIONS)).wait()
        return result
