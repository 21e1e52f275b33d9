"""
    Buffer{T}(undef, dims...; device=0)
    Buffer(array; device=0)

Memory on a GPU, for those without CUDA.jl. `Array(buffer)` copies it to the host, and `close` frees
it at once. Otherwise the collector does, at the latest when the GPU has no room for a new one.
"""
struct Buffer{T,N}
    handle::Handle
    dims::Dims{N}
end

function Buffer{T}(::UndefInitializer, dims::Integer...; device::Integer=0) where {T}
    all(>=(0), dims) || throw(Error(:invalid_argument, "cannot make a buffer of size $dims."))
    bytes = foldl(Base.checked_mul, Csize_t.(dims); init=Csize_t(size_of(T)))
    allocate() = Handle(:headrace_buffer_destroy) do made
        @checked headrace_buffer_create(
            bytes::Csize_t, device::Cint, C_NULL::Ptr{Cvoid}, made::Ref{Ptr{Cvoid}})
    end
    handle = try
        allocate()
    catch error
        error isa Error && error.code == :out_of_memory || rethrow()
        GC.gc()  # Unreachable buffers may fill the GPU, which the collector cannot see.
        allocate()
    end
    Buffer{T,length(dims)}(handle, dims)
end

Buffer{T}(::UndefInitializer, dims::Dims; device::Integer=0) where {T} =
    Buffer{T}(undef, dims...; device)

Buffer(array::Array{T}; device::Integer=0) where {T} =
    copy_all!(Buffer{T}(undef, size(array); device), array)

Base.Array(buffer::Buffer{T}) where {T} = copy_all!(Array{T}(undef, size(buffer)), buffer)
Base.close(buffer::Buffer) = close(buffer.handle)
Base.eltype(::Type{<:Buffer{T}}) where {T} = T
Base.show(io::IO, buffer::Buffer) = print(io, typeof(buffer), " of size ", size(buffer))
Base.length(buffer::Buffer) = prod(buffer.dims)
Base.size(buffer::Buffer) = buffer.dims
Base.sizeof(buffer::Buffer) = bytes_of(buffer)

function Base.pointer(buffer::Buffer{T}) where {T}
    data = Ref(C_NULL)
    @checked headrace_buffer_data(buffer.handle::Ptr{Cvoid}, data::Ref{Ptr{Cvoid}})
    Ptr{T}(data[])
end

"Sets every byte to zero, and waits."
function zero!(buffer::Buffer)
    GC.@preserve buffer @checked headrace_fill(
        address(buffer)::UInt, bytes_of(buffer)::Csize_t, 0::UInt8, C_NULL::Ptr{Cvoid})
    buffer
end

"What has a `pointer` to numbers that follow one another. A `CuArray` is a `DenseArray`."
const Contiguous = Union{DenseArray,Buffer,Base.FastContiguousSubArray{<:Any,<:Any,<:DenseArray}}

"The room that an element takes in an array."
function size_of(T)
    isbitstype(T) && return Base.elsize(Vector{T})
    throw(Error(:invalid_argument, "cannot move elements of $T: they are not bits."))
end

address(memory::Contiguous) = UInt(pointer(memory))
bytes_of(memory::Contiguous) = length(memory) * size_of(eltype(memory))

function device_of(address::UInt)
    device = Ref{Cint}()
    @checked headrace_device_of(address::UInt, device::Ref{Cint})
    device[]
end

function copy_all!(destination, source)
    GC.@preserve destination source @checked headrace_copy(
        address(destination)::UInt, address(source)::UInt, bytes_of(source)::Csize_t,
        C_NULL::Ptr{Cvoid})
    destination
end
