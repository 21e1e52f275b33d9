const NO_VERIFY = 8
const UNSAFE_CASTING = 16
const DRY_RUN = 1

const Source = Union{AbstractString,AbstractVector{<:AbstractString}}

"""
    Model(source)
    Model(f, source)

Stored tensors, listed from their headers alone. `source` is a safetensors, `.hrz`, PyTorch, `.npy`
or `.npz` file, an index of shards, a model's folder, a URL, or a vector of files. The second form
closes it after `f(model)`. Close a model only when no other task uses it.
"""
struct Model
    handle::Handle
end

function Model(path::AbstractString)
    check_path(path)
    Model(Handle(:headrace_model_close) do made
        @checked headrace_model_open(path::Cstring, made::Ref{Ptr{Cvoid}})
    end)
end

function Model(paths::AbstractVector{<:AbstractString})
    foreach(check_path, paths)
    files = collect(String, paths)
    Model(Handle(:headrace_model_close) do made
        @checked headrace_model_open_files(
            files::Ptr{Cstring}, length(files)::Csize_t, made::Ref{Ptr{Cvoid}})
    end)
end

function Model(f::Function, source::Source)
    model = Model(source)
    try
        f(model)
    finally
        close(model)
    end
end

Base.close(model::Model) = close(model.handle)

"""
What a header says of a tensor: its `name`, `eltype`, `size` and `bytes`. The size is that of the
array which a load gives, and so the reverse of the stored shape.
"""
struct TensorInfo
    name::String
    eltype::DataType
    size::Dims
    bytes::Int
end

"Both `headrace_tensor_info` and `headrace_tensor` start with this."
struct CTensorInfo
    name::Cstring
    dtype::Cstring
    shape::Ptr{UInt64}
    rank::Csize_t
    bytes::UInt64
end

struct CTensor
    info::CTensorInfo
    memory::Ptr{Cvoid}
    tied_to::Cstring
end

struct CMetadataEntry
    key::Cstring
    value::Cstring
end

struct CSelection
    struct_size::Csize_t
    names::Ptr{Cstring}
    name_count::Csize_t
    dtype::Ptr{UInt8}
    flags::UInt64
end

struct CTensorRead
    struct_size::Csize_t
    name::Ptr{UInt8}
    memory::UInt
    size::Csize_t
    dtype::Ptr{UInt8}
end

"The caller preserves the owner of what `tensor` points to."
function TensorInfo(tensor::CTensorInfo)
    T, bytes = eltype_of(Symbol(unsafe_string(tensor.dtype))), Int(tensor.bytes)
    dims = [Int(unsafe_load(tensor.shape, axis)) for axis in Int(tensor.rank):-1:1]
    is_packed = T <: Raw && prod(dims) != bytes
    TensorInfo(unsafe_string(tensor.name), T, is_packed ? (bytes,) : Tuple(dims), bytes)
end

"The `TensorInfo` of each stored tensor, in the order of the header or the index."
function tensors(model::Model)
    count, found = Ref{Csize_t}(), Ref{Ptr{CTensorInfo}}()
    @checked headrace_model_tensor_count(model.handle::Ptr{Cvoid}, count::Ref{Csize_t})
    GC.@preserve model map(0:Int(count[])-1) do index
        @checked headrace_model_tensor(
            model.handle::Ptr{Cvoid}, index::Csize_t, found::Ref{Ptr{CTensorInfo}})
        TensorInfo(unsafe_load(found[]))
    end
end

function find_tensor(model::Model, name::String)
    found = Ref{Ptr{CTensorInfo}}()
    @checked headrace_model_find(
        model.handle::Ptr{Cvoid}, name::Cstring, found::Ref{Ptr{CTensorInfo}})
    GC.@preserve model TensorInfo(unsafe_load(found[]))
end

"The strings that were saved beside the tensors, as a `Dict`."
function metadata(model::Model)
    entries, count = Ref{Ptr{CMetadataEntry}}(), Ref{Csize_t}()
    @checked headrace_model_metadata(
        model.handle::Ptr{Cvoid}, entries::Ref{Ptr{CMetadataEntry}}, count::Ref{Csize_t})
    GC.@preserve model Dict{String,String}(unsafe_string(entry.key) => unsafe_string(entry.value)
        for entry in unsafe_wrap(Array, entries[], count[]))
end

function warn_of_omissions(model::Model)
    warning = Ref{Cstring}()
    @checked headrace_model_warning(model.handle::Ptr{Cvoid}, warning::Ref{Cstring})
    warning[] == C_NULL || @warn GC.@preserve model unsafe_string(warning[])
end

"Each tensor as a load would give it, with the name of the one that it is tied to, or `nothing`."
function select(model::Model, names::Union{Vector{String},Nothing}, dtype)
    texts = Cstring[Base.unsafe_convert(Cstring, name) for name in something(names, ())]
    name_count = length(texts)
    push!(texts, C_NULL)  # An empty vector may have a null pointer, which would select all.
    selection = CSelection(sizeof(CSelection), isnothing(names) ? C_NULL : pointer(texts),
        name_count, text_of(dtype), DRY_RUN)
    listed = GC.@preserve names texts Handle(:headrace_tensors_destroy) do made
        @checked headrace_tensors_load(model.handle::Ptr{Cvoid}, selection::Ref{CSelection},
            (-1)::Cint, C_NULL::Ptr{Cvoid}, made::Ref{Ptr{Cvoid}}, C_NULL::Ptr{Cvoid})
    end
    count, found = Ref{Csize_t}(), Ref{Ptr{CTensor}}()
    @checked headrace_tensors_count(listed::Ptr{Cvoid}, count::Ref{Csize_t})
    GC.@preserve listed map(0:Int(count[])-1) do index
        @checked headrace_tensors_at(listed::Ptr{Cvoid}, index::Csize_t, found::Ref{Ptr{CTensor}})
        (; info, tied_to) = unsafe_load(found[])
        TensorInfo(info), tied_to == C_NULL ? nothing : unsafe_string(tied_to)
    end
end

function load_flags(casting::Symbol, verify::Bool)
    casting in (:checked, :unsafe) || throw(Error(:invalid_argument,
        "cannot load with casting=$(repr(casting)). It is :checked or :unsafe."))
    (casting == :unsafe ? UNSAFE_CASTING : 0) | (verify ? 0 : NO_VERIFY)
end

"Fills each memory with the tensor of its name, cast to its type, as one transfer."
function read_tensors!(model::Model, targets::Vector{Pair{String,Any}}; keywords...)
    GC.@preserve targets begin
        reads = CTensorRead[CTensorRead(sizeof(CTensorRead), pointer(name), address(memory),
            bytes_of(memory), text_of(cast_to(eltype(memory)))) for (name, memory) in targets]
        filled = findfirst(read -> read.size > 0, reads)
        start = isnothing(filled) ? UInt(0) : reads[filled].memory
        with_options(start; keywords...) do options, report
            @checked headrace_model_load(model.handle::Ptr{Cvoid}, reads::Ptr{CTensorRead},
                length(reads)::Csize_t, options::Ref{CTransferOptions}, report::Ref{Ptr{CReport}})
        end
    end
end

"""
    load(source; names, eltype, device, casting=:checked, verify=true, cache) -> Dict

Loads the tensors of a `Model`, or of what `Model` opens, into new `Array`s, or into `Buffer`s on
the GPU with the number `device`. Tied names share one array.

Files are row-major and Julia is column-major, so **the dimensions are reversed** and no byte moves:
Python's `w[i, j]` is `w[j + 1, i + 1]`.

- `names` is a collection of names, by default all.
- `eltype` casts the tensors of its family (floats, integers or complex numbers), except 0-d ones.
  A value that overflows is an error, unless `casting` is `:unsafe`.
- `verify=false` skips the stored checksums, and `cache` is as for `read!`.
"""
function load(model::Model; names=nothing, eltype::Union{Type,Nothing}=nothing,
              device::Union{Integer,Nothing}=nothing, casting=:checked, verify=true, cache=nothing)
    flags = load_flags(casting, verify)
    dtype = isnothing(eltype) ? nothing : cast_to(eltype)
    isnothing(names) && warn_of_omissions(model)
    arrays, targets = Dict{String,Any}(), Pair{String,Any}[]
    try
        for (tensor, tied_to) in select(model, listed_names(names), dtype)
            # The caller's own BFloat16 is kept.
            T = dtype_of(tensor.eltype) == dtype ? eltype : tensor.eltype
            if isnothing(tied_to)
                push!(targets, tensor.name => new_array(T, tensor.size, device))
            end
            arrays[tensor.name] = isnothing(tied_to) ? last(targets).second : arrays[tied_to]
        end
        read_tensors!(model, targets; cache, flags)
    catch
        isnothing(device) || foreach(close, values(arrays))
        rethrow()
    end
    arrays
end

load(source::Source; keywords...) = Model(model -> load(model; keywords...), source)

listed_names(::Nothing) = nothing
listed_names(name::Union{AbstractString,Symbol}) = [String(name)]
listed_names(names) = String[String(name) for name in names]

new_array(T, dims, ::Nothing) = Array{T}(undef, dims)
new_array(T, dims, device) = Buffer{T}(undef, dims; device)

"""
    load!(destinations, source; stream, casting=:checked, verify=true, cache) -> Report

Fills your own memory from a `Model`, or from what `Model` opens. `destinations` is a `Dict` or a
`NamedTuple` from names to anything that `read!` fills. Each has the size that `load` would give,
and its tensor is cast to its type. Floats go into integers only with `casting=:unsafe`.
"""
function load!(destinations::Union{AbstractDict,NamedTuple}, model::Model; stream=nothing,
               casting=:checked, verify=true, cache=nothing)
    flags = load_flags(casting, verify)
    targets = Pair{String,Any}[String(name) => memory for (name, memory) in pairs(destinations)]
    for (name, memory) in targets
        fault = mismatch(find_tensor(model, name), memory, casting)
        isnothing(fault) || throw(Error(:invalid_argument, "cannot load $(repr(name)): $fault."))
    end
    read_tensors!(model, targets; stream, cache, flags)
end

load!(destinations, source::Source; keywords...) =
    Model(model -> load!(destinations, model; keywords...), source)

"Why the memory cannot take the tensor, or `nothing`."
function mismatch(tensor::TensorInfo, memory, casting)
    if !(memory isa Contiguous)
        "its destination, a $(typeof(memory)), is not contiguous memory"
    elseif size(memory) != tensor.size
        "it has size $(tensor.size) in Julia's order, but its destination $(size(memory))"
    elseif casting == :checked && eltype(memory) <: Integer &&
           contains(String(dtype_of(tensor.eltype)), "float")
        "it has floats, but its destination integers. Give floats, or casting=:unsafe"
    end
end
