# Finding libheadrace, calling it, and owning its handles.

const library = Ref{Ptr{Cvoid}}(C_NULL)
const LIBRARY = "libheadrace.so.0.1"

"Searches `HEADRACE_LIB_DIR`, the checkout's build, the installed libraries, and pip's package."
function open_library()
    haskey(ENV, "HEADRACE_LIB_DIR") && return dlopen(joinpath(ENV["HEADRACE_LIB_DIR"], LIBRARY))
    built = joinpath(@__DIR__, "..", "..", "build", "lib", LIBRARY)
    isfile(built) && return dlopen(built)
    installed = dlopen(LIBRARY; throw_error=isnothing(Sys.which("headrace")))
    @something installed dlopen(joinpath(readchomp(`headrace config --libdir`), LIBRARY))
end

function __init__()
    library[] = try
        open_library()
    catch cause
        error("""
              $(sprint(showerror, cause))
              Install Headrace with pip, so that `headrace` is on the PATH,
              or set HEADRACE_LIB_DIR to the library's folder.""")
    end
end

"A failure: its `code`, such as `:not_found`, and a `message` that names the cause."
struct Error <: Exception
    code::Symbol
    message::String
end

Base.showerror(io::IO, error::Error) = print(io, "Headrace.Error: ", error.message)

entry(name::Symbol) = dlsym(library[], name)

# The message is the thread's, and nothing here lets the task move to another.
function check(status::Cint)
    status == 0 && return nothing
    message = unsafe_string(ccall(entry(:headrace_error_message), Cstring, ()))
    code = unsafe_string(ccall(entry(:headrace_status_name), Cstring, (Cint,), status))
    throw(Error(Symbol(code), message))
end

"`@checked headrace_name(argument::Type, ...)` calls that function, and throws its error."
macro checked(call)
    name, arguments = QuoteNode(call.args[1]), call.args[2:end]
    values = [esc(argument.args[1]) for argument in arguments]
    types = [esc(argument.args[2]) for argument in arguments]
    :(check(ccall(entry($name), Cint, ($(types...),), $(values...))))
end

"A symbol as a C string, which is never freed, or null for `nothing`."
text_of(name::Symbol) = Base.unsafe_convert(Ptr{UInt8}, name)
text_of(::Nothing) = Ptr{UInt8}(0)

"Refuses a path that C would cut short. The message leaves it out, since a URL may hold a secret."
function check_path(path::AbstractString)
    '\0' in path && throw(Error(:invalid_argument, "cannot open a path that has a zero byte."))
end

"Owns a handle until it is closed or collected."
mutable struct Handle
    @atomic pointer::Ptr{Cvoid}
    const destroy::Ptr{Cvoid}
end

"`make` is given the place for a new handle, which the function named `destroy` ends."
function Handle(make, destroy::Symbol)
    made = Ref(C_NULL)
    make(made)
    finalizer(close, Handle(made[], entry(destroy)))
end

function Base.close(handle::Handle)
    pointer = @atomicswap handle.pointer = C_NULL
    pointer == C_NULL || ccall(handle.destroy, Cint, (Ptr{Cvoid},), pointer)
    nothing
end

function Base.unsafe_convert(::Type{Ptr{Cvoid}}, handle::Handle)
    pointer = @atomic handle.pointer
    pointer == C_NULL ? throw(Error(:invalid_argument, "cannot use it: it is closed.")) : pointer
end

"How many GPUs this process can use: 0 without a working driver."
function gpu_count()
    count = Ref{Cint}()
    @checked headrace_gpu_count(count::Ref{Cint})
    Int(count[])
end

"Names a `CUstream`, given as a pointer or an integer. 0 is the default stream."
native_stream(stream, device) =
    Handle(:headrace_stream_destroy) do made
        @checked headrace_stream_from_native_handle(
            UInt(stream)::UInt, device::Cint, made::Ref{Ptr{Cvoid}})
    end

"Waits for the work on a GPU's default stream."
function synchronize(; device::Integer=0)
    stream = native_stream(0, device)
    @checked headrace_stream_synchronize(stream::Ptr{Cvoid})
    close(stream)
end
