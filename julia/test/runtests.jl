using Headrace, Test
using Headrace: Buffer, File, Kernel

function failure(work)
    try
        work()
    catch error
        error isa Headrace.Error && return "$(error.code): $(error.message)"
        rethrow()
    end
    "none"
end

# As much of CUDA.jl's CuArray as Headrace uses: a dense array whose pointer is not a Ptr.
struct ForeignPointer
    address::UInt
end
Base.UInt(pointer::ForeignPointer) = pointer.address

struct ForeignArray{T,N} <: DenseArray{T,N}
    buffer::Buffer{T,N}
end
Base.size(array::ForeignArray) = size(array.buffer)
Base.pointer(array::ForeignArray) = ForeignPointer(UInt(pointer(array.buffer)))

const has_gpu = Headrace.gpu_count() > 0 || haskey(ENV, "HEADRACE_REQUIRE_GPU")
const numbers = rand(Float32, 300, 2001)
const path = tempname()
write(path, numbers)

@testset "reads fill arrays and views" begin
    File(path) do file
        array = similar(numbers)
        report = read!(file, array; cache=:keep)
        @test array == numbers
        @test filesize(file) == report.bytes == sizeof(numbers)
        @test report.routes == Dict("host" => sizeof(numbers))
        @test report.seconds > 0

        columns = zeros(Float32, 300, 3)
        read!(file, view(columns, :, 2); offset=4 * 300)
        @test columns == [zeros(300) numbers[:, 2] zeros(300)]
        @test read!(file, UInt8[]).bytes == 0
        @test_throws EOFError read!(file, array; offset=1)
        short = GC.@preserve array unsafe_read(file, pointer(array), 8; offset=filesize(file) - 3)
        @test short.bytes == 3
    end
end

@testset "writes" begin
    other = tempname()
    File(file -> write(file, UInt8[1, 2, 3]; durable=true), other, "w")
    File(file -> write(file, UInt8[9]; offset=1), other, "r+")
    @test read(other) == [1, 9, 3]
end

@testset "bad input names its cause" begin
    file = File(path)
    @test contains(failure(() -> File("no such file")), r"^not_found: .*no such file")
    @test contains(failure(() -> File(path, "a")), "The modes are")
    for arguments in (("s3://a/b?secret", "a"), ("s3://a/b?secret\0",))
        @test contains(failure(() -> File(arguments...)), r"^invalid_argument: (?!.*secret)")
    end
    @test contains(failure(() -> read!(file, [1]; offset=-1)), r"^out_of_range: .*offset -1")
    @test contains(failure(() -> read!(file, Any[1])), "not bits")
    @test contains(failure(() -> read!(file, [1]; cache=:warm)), "bypass")
    @test contains(failure(() -> read!(file, [1]; stream=0)), "not known to CUDA")
    @test contains(failure(() -> unsafe_read(file, C_NULL, 1)), "`memory` is null")
    @test contains(failure(() -> Buffer{Int}(undef, 1; device=99)), r"^no_device")
    @test contains(failure(() -> Buffer{Int}(undef, 2, -1)), "of size (2, -1)")
    @test_throws MethodError read!(file, view(numbers, 1, :))
    close(file)
    close(file)
    @test contains(failure(() -> filesize(file)), "it is closed")
end

include("models.jl")

if has_gpu
    @testset "GPU memory" begin
        buffer = Buffer{Float32}(undef, size(numbers))
        @test sizeof(buffer) == sizeof(numbers)
        report = File(file -> read!(file, ForeignArray(buffer); stream=C_NULL), path)
        @test !haskey(report.routes, "host")
        @test Array(buffer) == numbers

        other = tempname()
        File(file -> write(file, Buffer(numbers)), other, "w")
        @test read(other) == read(path)
        close(buffer)
        @test contains(failure(() -> Array(buffer)), "it is closed")
    end

    @testset "unreachable buffers make room for new ones" begin
        # The mock GPU has 1 GiB.
        @noinline allocate_and_forget() = sizeof(Buffer{UInt8}(undef, 600 << 20))
        @test [allocate_and_forget() for _ in 1:2] == [600 << 20, 600 << 20]
    end

    @testset "kernels" begin
        matvec = Kernel(read(joinpath(@__DIR__, "../examples/matvec.cu"), String), "matvec")
        a, x, y = Buffer.((Float32[1 2 3; 4 5 6], Float32[1, 10, 100], Float32[7, 7]))
        matvec(a, x, Headrace.zero!(y), 2, 3, 2; threads=(2, 2))
        @test Array(y) == [321, 654]
        @test contains(failure(() -> matvec(a, Buffer([1.0]), y, 2, 3, 2; threads=2)), "float64")
        @test contains(failure(() -> matvec(a, x, y, -2, 3, 2; threads=2)), r"^out_of_range")
    end
end
