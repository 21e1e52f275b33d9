"""A drop-in for the safetensors package: put `headrace.` before its name in an import.

It follows safetensors 0.9, and saves the same bytes. As in the original, PyTorch tensors on the CPU
lie in a private mapping unless `backend="pread"`. They are read when touched, truncating the file
under them raises SIGBUS, and `hr.record()` does not show them.

Differences in loading:

- From the third call of `get_tensor` in the order of `keys` or `offset_keys`, it reads ahead: no
  more than the loop has taken so far, and at most 1 GiB on a GPU or 256 MiB on the host. A jump, or
  the end of the `with` block, frees that memory.
- A request for a whole tensor checks the checksum that `hr.save` stored. Damage raises a
  `SafetensorError` that is also an `hr.ChecksumError`.
- A file that is overwritten in place while open raises `hr.FileChangedError`, unless it is mapped.
- `framework` may also be "cupy", or "headrace" for `hr.Array`s. TensorFlow, MLX and Paddle are
  errors. JAX gets the `device` that you give, and 64-bit types as they are stored.
- `device` is the CPU or CUDA, and may be a `torch.device`. A missing GPU raises `hr.NoDeviceError`
  when the file is opened.
- Slices that are not mapped own their memory, and follow NumPy's basic indexing. PyTorch's lists
  and masks read the whole tensor. Slices of float4 count single elements, and must cover whole
  bytes.
- float8 loads for NumPy, through `ml_dtypes`. `headrace.safetensors.torch.load` takes float4 and
  float8_e8m0fnu.
- A header with a repeated name, or beyond Headrace's limits, is a `SafetensorError`. That class is
  an `hr.Error`, with other messages than the original's.
- `prefetch` also takes the CPU and the other frameworks, and ignores `threads`. It allocates all
  the planned tensors at once, and iterating gives them in the order of the file.
- URLs are refused.

Differences in saving:

- A meta tensor raises `ValueError`, complex128 raises `SafetensorError`, and a value that is no
  array raises `TypeError`.
- Non-contiguous NumPy arrays, and lazily conjugated or negated tensors, are stored with the values
  that you see.
- A tensor named "__metadata__" is refused. Saving no tensors with `metadata={}` writes a valid
  file. Metadata keeps the order given.
- A file gets the permissions of the one that it replaces, or else those of the umask, and not 0600.
- `save_model` does not change the caller's `metadata`.

Absent are `serialize`, `serialize_file`, `deserialize`, `TensorSpec`, `PySafeSlice`,
`__version__`, and the modules `flax`, `tensorflow`, `mlx` and `paddle`.
"""

from headrace.safetensors._errors import SafetensorError
from headrace.safetensors._open import TensorMeta, safe_open
from headrace.safetensors._prefetch import PrefetchLoader

__all__ = ["PrefetchLoader", "SafetensorError", "TensorMeta", "safe_open"]
