const ARRAY = 1
const VALUE = 3

"""
    Kernel(code, name; device=0)

A kernel from CUDA C++ or PTX. `kernel(arguments...; threads)` checks the arguments against its
signature, and queues it on the default stream, in blocks whose size is chosen by occupancy.
`threads` is one to three sizes. The caller keeps the arrays alive until it has run.
"""
struct Kernel
    handle::Handle
end

function Kernel(code::AbstractString, name::AbstractString; device::Integer=0)
    text = String(code)
    unit = Handle(:headrace_module_destroy) do made
        @checked headrace_module_create(text::Ptr{UInt8}, sizeof(text)::Csize_t, device::Cint,
            C_NULL::Ptr{Cvoid}, made::Ref{Ptr{Cvoid}})
    end
    Kernel(Handle(:headrace_kernel_destroy) do made
        @checked headrace_module_kernel(unit::Ptr{Cvoid}, name::Cstring, made::Ref{Ptr{Cvoid}})
    end)
end

struct CArgument
    kind::Cint
    data::UInt
    size::Csize_t
    dtype::Ptr{UInt8}
end

struct CLaunchOptions
    struct_size::Csize_t
    rank::Csize_t
    threads::Ptr{UInt64}
end

# A value is put in an array, which gives it an address.
held(memory::Contiguous) = (ARRAY, memory)
held(value) = (VALUE, [value])

# Types that the library does not know are checked only by their size.
described(kind, memory) =
    CArgument(kind, address(memory), bytes_of(memory), text_of(dtype_of(eltype(memory))))

function (kernel::Kernel)(arguments...; threads)
    sizes = UInt64[threads...]
    isempty(sizes) && throw(Error(:invalid_argument, "cannot launch: `threads` has no size."))
    kept = map(held, arguments)
    GC.@preserve sizes kept begin
        list = CArgument[described(kind, memory) for (kind, memory) in kept]
        options = CLaunchOptions(sizeof(CLaunchOptions), length(sizes), pointer(sizes))
        @checked headrace_kernel_launch(kernel.handle::Ptr{Cvoid}, options::Ref{CLaunchOptions},
            list::Ptr{CArgument}, length(list)::Csize_t)
    end
end
