# The library's types of elements, and those of Julia that stand for them.

"""
A bfloat16 number, for storage: arithmetic gives a `Float32`, which holds every value exactly.
`reinterpret` turns an array of them into one of BFloat16s.jl.
"""
primitive type BFloat16 <: AbstractFloat 16 end

"Rounds to the nearest, and ties to even."
function BFloat16(x::Union{Base.IEEEFloat,Integer})
    isnan(x) && return reinterpret(BFloat16, 0x7fc0)
    # Rounding to odd first keeps a number that lies beside a tie from becoming one.
    single = Float32(Float64(x), RoundToZero)
    bits = reinterpret(UInt32, single) | (single != x)
    reinterpret(BFloat16, ((bits + 0x7fff + (bits >> 16 & 0x1)) >> 16) % UInt16)
end

Base.Float32(x::BFloat16) = reinterpret(Float32, UInt32(reinterpret(UInt16, x)) << 16)
Base.Float16(x::BFloat16) = Float16(Float32(x))
Base.Float64(x::BFloat16) = Float64(Float32(x))
Base.promote_rule(::Type{BFloat16}, T::Type{<:Union{Base.IEEEFloat,Integer}}) =
    promote_type(Float32, T)
Base.eps(::Type{BFloat16}) = BFloat16(2.0^-7)
Base.round(x::BFloat16, mode::RoundingMode) = round(Float32(x), mode)
Base.show(io::IO, x::BFloat16) = print(io, "BFloat16(", Float32(x), ")")
for operation in (:-, :abs, :sqrt, :exp, :log, :tanh, :isfinite, :isnan, :signbit, :decompose)
    @eval Base.$operation(x::BFloat16) = Base.$operation(Float32(x))
end
for operation in (:+, :-, :*, :/, :(==), :<, :<=)
    @eval Base.$operation(x::BFloat16, y::BFloat16) = $operation(Float32(x), Float32(y))
end

"""
One byte of a type that Julia lacks, such as `Raw{:float8_e4m3fn}`. A tensor whose elements are not
one byte each arrives as a vector of these.
"""
primitive type Raw{dtype} 8 end

const ELTYPES = Dict{Symbol,DataType}(
    :bool => Bool, :uint8 => UInt8, :uint16 => UInt16, :uint32 => UInt32, :uint64 => UInt64,
    :int8 => Int8, :int16 => Int16, :int32 => Int32, :int64 => Int64,
    :bfloat16 => BFloat16, :float16 => Float16, :float32 => Float32, :float64 => Float64,
    :complex64 => ComplexF32, :complex128 => ComplexF64)
const DTYPES = Dict(T => dtype for (dtype, T) in ELTYPES)

eltype_of(dtype::Symbol) = get(() -> Raw{dtype}, ELTYPES, dtype)

"The library's name for the type, or `nothing`. It knows the `BFloat16` of any module by its name."
dtype_of(T::Type) =
    isprimitivetype(T) && nameof(T) == :BFloat16 ? :bfloat16 : get(DTYPES, T, nothing)
dtype_of(::Type{Raw{dtype}}) where {dtype} = dtype

"As `dtype_of`, for a type that a tensor is to be cast to."
cast_to(T::Type) = @something dtype_of(T) throw(Error(:invalid_argument,
    "cannot load elements of $T. Give a type of numbers, such as Float32."))
