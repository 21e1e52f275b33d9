// The one module that holds all built-in kernels.

#include "cuda/kernels/crc32c.cuh"
#include "cuda/kernels/repack.cuh"
