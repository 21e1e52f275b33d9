"""
Moves bytes and tensors between files and host or GPU memory at the speed of the slowest link.

Nothing is exported. `Headrace.load` loads a model, and a `Headrace.File` answers to Base's `read!`,
`write`, `filesize` and `close`.
"""
module Headrace

using Libdl

include("library.jl")
include("memory.jl")
include("file.jl")
include("dtypes.jl")
include("model.jl")
include("kernel.jl")

end
