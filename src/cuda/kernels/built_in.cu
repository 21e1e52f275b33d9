// The one module that holds all built-in kernels.

#include "cuda/kernels/codec.cuh"
#include "cuda/kernels/convert.cuh"
#include "cuda/kernels/crc.cuh"
#include "cuda/kernels/repack.cuh"
