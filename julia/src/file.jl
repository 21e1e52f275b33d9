const MODES = Dict("r" => 0, "r+" => 1, "w" => 2)
const DURABLE = 1

"""
    File(path, mode="r")
    File(f, path, mode="r")

An open regular file, or an http, https or s3 URL. The modes are "r", "r+" and "w". The second form
closes it after `f(file)`. Close a file only when no other task uses it.
"""
struct File
    handle::Handle

    function File(path::AbstractString, mode::AbstractString="r")
        haskey(MODES, mode) || throw(Error(:invalid_argument,
            "cannot open a file in mode $(repr(mode)). The modes are r, r+ and w."))
        check_path(path)
        new(Handle(:headrace_file_close) do made
            @checked headrace_file_open(path::Cstring, MODES[mode]::Cint, made::Ref{Ptr{Cvoid}})
        end)
    end
end

function File(f::Function, arguments::AbstractString...)
    file = File(arguments...)
    try
        f(file)
    finally
        close(file)
    end
end

Base.close(file::File) = close(file.handle)

function Base.filesize(file::File)
    size = Ref{UInt64}()
    @checked headrace_file_size(file.handle::Ptr{Cvoid}, size::Ref{UInt64})
    Int(size[])
end

"What a transfer did: its `bytes`, `seconds`, `routes` (bytes by name) and `notes`."
struct Report
    bytes::Int
    seconds::Float64
    routes::Dict{String,Int}
    notes::Vector{String}
end

struct CRouteBytes
    route::Cstring
    bytes::UInt64
end

struct CReport
    bytes::UInt64
    seconds::Float64
    cached_bytes::UInt64
    verified_bytes::UInt64
    routes::Ptr{CRouteBytes}
    route_count::Csize_t
    notes::Ptr{Cstring}
    note_count::Csize_t
end

struct CTransferOptions
    struct_size::Csize_t
    stream::Ptr{Cvoid}
    cache::Ptr{UInt8}
    route::Ptr{UInt8}
    flags::UInt64
end

function take_report(made::Ptr{CReport})
    fields = unsafe_load(made)
    routes = [unsafe_load(fields.routes, i) for i in 1:fields.route_count]
    report = Report(fields.bytes, fields.seconds,
        Dict(unsafe_string(one.route) => one.bytes for one in routes),
        [unsafe_string(unsafe_load(fields.notes, i)) for i in 1:fields.note_count])
    @checked headrace_report_destroy(made::Ptr{CReport})
    report
end

"""
Gives `call` the options of a transfer and the place for its report, and returns that report.
`start` is an address in the memory, or 0 if that is empty.
"""
function with_options(call, start::UInt; stream=nothing, cache::Union{Symbol,Nothing}=nothing,
                      flags=0)
    named = isnothing(stream) || start == 0 ? C_NULL : native_stream(stream, gpu_for(start))
    made = Ref{Ptr{CReport}}()
    GC.@preserve named call(CTransferOptions(sizeof(CTransferOptions),
        Base.unsafe_convert(Ptr{Cvoid}, named), text_of(cache), C_NULL, flags), made)
    take_report(made[])
end

"Calls `headrace_file_read` or `headrace_file_write`, which take the same."
function transfer(name, file, start::UInt, bytes; offset::Integer=0, keywords...)
    offset >= 0 || throw(Error(:out_of_range, "cannot use the offset $offset: the first is 0."))
    with_options(bytes == 0 ? UInt(0) : start; keywords...) do options, report
        check(ccall(entry(name), Cint,
            (Ptr{Cvoid}, UInt, Csize_t, UInt64, Ref{CTransferOptions}, Ref{Ptr{CReport}}),
            file.handle, start, bytes, offset, options, report))
    end
end

# A stream's handle does not say whose it is, so the memory must.
function gpu_for(start::UInt)
    device = device_of(start)
    device >= 0 || throw(Error(:invalid_argument,
        "cannot follow a stream: the memory is not known to CUDA. Leave `stream` out."))
    device
end

"""
    read!(file, memory; offset=0, stream=nothing, cache=nothing) -> Report

Fills an `Array`, a `CuArray`, a `Buffer` or a contiguous view from `offset`, which counts bytes.
The read follows the earlier work on `stream`, a `CUstream`, or else on the default stream. `cache`
is `:auto`, `:keep` or `:bypass`. A file that ends too soon is an `EOFError`, as it is in Base.
"""
function Base.read!(file::File, memory::Contiguous; offset=0, stream=nothing, cache=nothing)
    bytes = bytes_of(memory)
    report = GC.@preserve memory unsafe_read(file, address(memory), bytes; offset, stream, cache)
    report.bytes == bytes ? report : throw(EOFError())
end

"""
    unsafe_read(file, pointer, bytes; offset=0, stream=nothing, cache=nothing) -> Report

Reads to a `Ptr`, a `CuPtr` or an address. At the end of the file it stops short.
"""
Base.unsafe_read(file::File, pointer, bytes::Integer; offset=0, stream=nothing, cache=nothing) =
    transfer(:headrace_file_read, file, UInt(pointer), bytes; offset, stream, cache)

"""
    write(file, memory; offset=0, stream=nothing, cache=nothing, durable=false) -> Report

The inverse of `read!`. With `durable`, it returns only when the bytes would survive a power cut.
"""
Base.write(file::File, memory::Contiguous; offset=0, stream=nothing, cache=nothing, durable=false) =
    GC.@preserve memory transfer(:headrace_file_write, file, address(memory), bytes_of(memory);
        offset, stream, cache, flags=durable ? DURABLE : 0)
