using Headrace: BFloat16, Model, Raw, load, load!

"Writes a safetensors file from the name, type, shape and bytes of each tensor."
function safetensors(tensors...; metadata="{}")
    entries, data = ["\"__metadata__\":$metadata"], UInt8[]
    for (name, dtype, shape, values) in tensors
        first = length(data)
        append!(data, reinterpret(UInt8, values))
        push!(entries, """ "$name":{"dtype":"$dtype","shape":[$(join(shape, ','))],
            "data_offsets":[$first,$(length(data))]}""")
    end
    header, path = "{$(join(entries, ','))}", tempname()
    write(path, UInt64(sizeof(header)), header, data)
    path
end

const ties = """{"version":1,"ties":{"head":"w"}}"""
# In Python, `w` is [[1, 2, 3], [4, 5, -6]].
const weights = safetensors(
    ("w", "BF16", (2, 3), [0x3f80, 0x4000, 0x4040, 0x4080, 0x40a0, 0xc0c0]),
    ("ids", "I64", (2,), [7, 300]), ("scale", "F64", (), [0.1]), ("none", "F32", (0, 2), Float32[]);
    metadata="""{"step":"7","headrace.checkpoint":$(repr(ties))}""")
const w = [1 4; 2 5; 3 -6]
const compressed = joinpath(@__DIR__, "../../tests/stored/0.3/shards")
const devices = has_gpu ? (nothing, 0) : (nothing,)

module Other
primitive type BFloat16 <: AbstractFloat 16 end
end

@testset "a model lists its tensors and metadata" begin
    model = Model(weights)
    listed = [(it.name, it.eltype, it.size, it.bytes) for it in Headrace.tensors(model)]
    @test listed == [("w", BFloat16, (3, 2), 12), ("ids", Int64, (2,), 16),
        ("scale", Float64, (), 8), ("none", Float32, (2, 0), 0)]
    @test Headrace.metadata(model)["step"] == "7"
    @test isempty(Model(Headrace.metadata, safetensors()))
    close(model)
    @test contains(failure(() -> load(model)), "it is closed")
end

@testset "a model loads with reversed dimensions" for device in devices
    all = load(weights; device)
    GC.gc(false)
    @test all["w"] isa (isnothing(device) ? Matrix{BFloat16} : Buffer{BFloat16,2})
    @test Array(all["w"]) == w
    @test all["head"] === all["w"]
    @test Array(all["scale"])[] == 0.1 && size(all["none"]) == (2, 0)

    some = load(weights; device, names=("head", "ids", "scale"), eltype=Float32)
    @test Dict(name => eltype(array) for (name, array) in some) ==
          Dict("head" => Float32, "ids" => Int64, "scale" => Float64)
    @test Array(some["head"]) == w
    @test isempty(load(weights; device, names=[]))
    @test Array(load(compressed; device)["ramp"]) == [i ÷ 5000 for i in 0:69_999]
end

@testset "types that Julia lacks" begin
    numbers = load(weights; names="w")["w"]
    @test sum(numbers) === 9.0f0 && maximum(numbers) == 5 && 2numbers[1] === 2.0f0
    @test repr(numbers[6]) == "BFloat16(-6.0)" && hash(numbers[6]) == hash(-6)
    @test sum(numbers; dims=1) == sum(w; dims=1) && numbers' * numbers == w' * w
    @test numbers ≈ w && sqrt(numbers[4]) === 2.0f0 && inv(numbers[2]) === 0.5f0
    @test sum(fill(BFloat16(1), 1000); dims=1) == [1000]  # A sum in bfloat16 would stop at 256.
    @test BFloat16.([257, 259, 257 + 1e-9, -257 - 1e-9, 1e39]) == [256, 260, 258, -258, Inf]
    @test isnan(BFloat16(NaN)) && round(BFloat16(2.5)) === 2.0f0
    @test eltype(load(weights; eltype=Other.BFloat16)["w"]) == Other.BFloat16

    narrow = safetensors(("e", "F8_E5M2", (1, 2), [0x3c, 0xc0]), ("f", "F4", (2, 2), [0x12, 0x34]))
    all = load([narrow, weights])
    @test all["e"] isa Matrix{Raw{:float8_e5m2}}
    @test reinterpret(UInt8, all["f"]) == [0x12, 0x34]
    @test contains(failure(() -> load(narrow; eltype=Float32)), "scales")
end

@testset "a model fills the caller's memory" begin
    columns, ids = zeros(Float32, 3, 4), zeros(UInt16, 2)
    report = load!((w=view(columns, :, 2:3), ids), weights)
    @test columns == [zeros(3) w zeros(3)] && ids == [7, 300] && report.seconds > 0
    integers = zeros(Int, 3, 2)
    @test contains(failure(() -> load!((w=integers,), weights)), "it has floats")
    load!(Dict("w" => integers), weights; casting=:unsafe)
    @test integers == w
    if has_gpu
        buffer = Buffer{Float32}(undef, 3, 2)
        load!(Dict("head" => ForeignArray(buffer)), weights; stream=C_NULL)
        @test Array(buffer) == w
    end
end

@testset "bad loads name their cause" begin
    into(memory) = failure(() -> load!(Dict{String,Any}("w" => memory), weights))
    @test contains(into(zeros(Float32, 2, 3)), "size (3, 2) in Julia's order")
    @test contains(into(zeros(Float32, 2, 3)'), "not contiguous")
    @test contains(into(fill('a', 3, 2)), "elements of Char")
    @test contains(failure(() -> load(weights; names=["v"])), r"^no_tensor: .*'v'")
    @test contains(failure(() -> load(weights; eltype=Int8)), "int8 cannot hold")
    @test contains(failure(() -> load(weights; casting=:any)), ":checked or :unsafe")
    @test contains(failure(() -> load(weights; device=99)), r"^no_device")
    @test contains(failure(() -> Model(["s3://a/b?secret\0"])), r"^invalid_argument: (?!.*secret)")

    content, damaged = read(joinpath(compressed, "model-00002-of-00002.hrz")), tempname()
    write(damaged, content[1:end-1])
    @test contains(failure(() -> load(damaged)), r"^bad_format")
    content[end÷2] ⊻= 1
    write(damaged, content)
    for device in devices
        @test contains(failure(() -> load(damaged; device)), r"^bad_checksum: .*'ramp'")
    end

    index = tempname()
    shard = repr(basename(weights))
    write(index, """{"weight_map":{"w":$shard,"lost":$shard}}""")
    @test_logs (:warn, r"without 'lost'") load(index)
end
