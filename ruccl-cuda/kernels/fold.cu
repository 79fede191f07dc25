// The one kernel, for each element type and operator. A launch runs every transfer that one step of
// a plan gives to one GPU. After a change, run scripts/cuda_ptx.py to regenerate fold.ptx.
//
// It uses no header, so that NVRTC alone compiles it. src/kernel/table.rs writes what it reads.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;

#define INLINE __device__ __forceinline__

// ---- Memory: N lanes of T, as one access. ----

template <class T, int N> struct alignas(sizeof(T) * N) Lanes {
    T lane[N];
};

template <int BYTES> struct Word;
template <> struct Word<1> { using Type = u8; };
template <> struct Word<2> { using Type = u16; };
template <> struct Word<4> { using Type = u32; };
template <> struct Word<8> { using Type = u64; };
template <> struct Word<16> { using Type = uint4; };

template <class To, class From> INLINE To bit_cast(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

template <class W> INLINE W& global(u64 address) {
    return *static_cast<W*>(__cvta_global_to_generic(address));
}

// ---- The table: four words for each transfer, then the addresses of their operands. ----
//
// In a mean of floats, a weight for each of a transfer's sources follows its addresses.

struct Transfer {
    u64 packs;    // 16-byte units, from the first aligned address on
    u64 singles;  // elements before and after the packs; all of them, if alignments differ
    u32 operands; // the word at which the sources' addresses start; the destinations' follow
    u32 divisor;
    u32 sources;
    u32 destinations;
};

struct Table {
    u64 words[500];
};

// The table comes by value if it fits, and otherwise lies in device memory. The empty statement
// hides where the address came from: NVRTC 11.8 would otherwise ignore `spilled` altogether.
INLINE const u64* locate(const Table& by_value, u64 spilled) {
    u64 address = reinterpret_cast<u64>(&by_value);
    asm("" : "+l"(address));
    return reinterpret_cast<const u64*>(spilled ? spilled : address);
}

// ---- Number formats: how an element is stored, and the wider type in which it is folded. ----

template <class T, class W = T> struct Integer {
    using Stored = T;
    using Wide = W;
    static INLINE W widen(T x) { return x; }
    static INLINE T narrow(W x, u32) { return T(x); }
};

// W holds the exact sum of any number of ranks that ruccl allows.
template <class T, class W> struct Averaged : Integer<T, W> {
    static INLINE T narrow(W sum, u32 divisor) { return T(sum / W(divisor)); }
};

// An exact sum of 64-bit integers, worth high * 2^32 + low.
struct Halves {
    i64 high;
    u64 low;
    INLINE Halves operator+(Halves other) const { return {high + other.high, low + other.low}; }
};

template <class T> struct Averaged<T, Halves> {
    using Stored = T;
    using Wide = Halves;
    static INLINE Halves widen(T x) { return {i64(x >> 32), u32(x)}; }

    // Long division of the magnitude, 32 bits at a time.
    static INLINE T narrow(Halves sum, u32 divisor) {
        const i64 top = sum.high + i64(sum.low >> 32);
        const u32 bottom = u32(sum.low);
        const bool negative = top < 0;
        const u64 high = negative ? -top - (bottom != 0) : top;
        const u32 low = negative ? 0u - bottom : bottom;
        const u64 quotient = (high / divisor << 32) + ((high % divisor << 32 | low) / divisor);
        return T(negative ? 0ull - quotient : quotient);
    }
};

struct F32 {
    using Stored = u32;
    using Wide = float;
    enum : u32 { QUIET_NAN = 0x7fc00000 };
    static INLINE float widen(u32 x) { return __uint_as_float(x); }
    static INLINE u32 round(float x) { return __float_as_uint(x); }
};

struct F64 {
    using Stored = u64;
    using Wide = double;
    enum : u64 { QUIET_NAN = 0x7ff8000000000000 };
    static INLINE double widen(u64 x) { return __longlong_as_double(x); }
    static INLINE u64 round(double x) { return __double_as_longlong(x); }
};

struct F16 {
    using Stored = u16;
    using Wide = float;
    enum : u16 { QUIET_NAN = 0x7e00 };
    static INLINE float widen(u16 x) {
        float wide;
        asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
        return wide;
    }
    static INLINE u16 round(float x) {
        u16 stored;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored) : "f"(x));
        return stored;
    }
};

// By hand, since sm_70 has no conversion for it.
struct Bf16 {
    using Stored = u16;
    using Wide = float;
    enum : u16 { QUIET_NAN = 0x7fc0 };
    static INLINE float widen(u16 x) { return __uint_as_float(u32(x) << 16); }
    static INLINE u16 round(float x) {
        const u32 bits = __float_as_uint(x);
        return u16((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    }
};

template <class F> struct Float : F {
    static INLINE typename F::Stored narrow(typename F::Wide x, u32) {
        return x != x ? typename F::Stored(F::QUIET_NAN) : F::round(x);
    }
};

template <class F> struct Divided : F {
    using Wide = typename F::Wide;
    static INLINE typename F::Stored narrow(Wide sum, u32 divisor, Wide scale = 1) {
        return Float<F>::narrow(sum / (Wide(divisor) * scale), 1);
    }
};

template <class Format> constexpr bool IS_WEIGHTED = false;
template <class F> constexpr bool IS_WEIGHTED<Divided<F>> = true;

// A float holds the sum of any number of halves.
template <class Format> constexpr bool CAN_OVERFLOW = IS_WEIGHTED<Format>;
template <> constexpr bool CAN_OVERFLOW<Divided<F16>> = false;

// ---- Operators. ----

template <class T> INLINE bool precedes(T a, T b) { return a < b; }

// Only the two zeros are equal with different bits, and the negative one comes first.
INLINE bool precedes(float a, float b) { return a < b || (a == b && __float_as_int(a) < 0); }
INLINE bool precedes(double a, double b) { return a < b || (a == b && __double_as_longlong(a) < 0); }

#define OPERATOR(name, result) \
    struct name { template <class T> static INLINE T apply(T a, T b) { return result; } }

OPERATOR(Sum, a + b);
OPERATOR(Product, a * b);
OPERATOR(Min, a != a || precedes(a, b) ? a : b);
OPERATOR(Max, a != a || precedes(b, a) ? a : b);
OPERATOR(And, a & b);
OPERATOR(Or, a | b);
OPERATOR(Xor, a ^ b);

// ---- The kernel. ----

template <class Format, int BYTES> constexpr int LANES = BYTES / sizeof(typename Format::Stored);
template <class Format, int BYTES> using Totals = typename Format::Wide[LANES<Format, BYTES>];
template <class Format, int BYTES> using Values = Lanes<typename Format::Stored, LANES<Format, BYTES>>;
template <int BYTES> using Bits = typename Word<BYTES>::Type;

// The BYTES bytes at one offset in each operand of a transfer.
template <int BYTES> struct Operands {
    const Transfer& transfer;
    const u64* addresses;
    u64 offset;
    INLINE Bits<BYTES>& operator[](u32 i) const { return global<Bits<BYTES>>(addresses[i] + offset); }
    INLINE u32 weight(u32 i) const { return addresses[transfer.sources + transfer.destinations + i]; }
};

// Folds the sources, of which the first has been read. It asks for IN_FLIGHT more before it uses
// one, since waiting for memory is all that takes time. Only a mean of floats uses `scale`.
template <class Format, class Operator, int BYTES, int IN_FLIGHT>
INLINE void accumulate(Totals<Format, BYTES>& totals, const Operands<BYTES>& operands,
                       Bits<BYTES> first_source, float scale) {
    using Wide = typename Format::Wide;
    const auto term = [&](Bits<BYTES> bits, u32 source, int i) {
        const Wide wide = Format::widen(bit_cast<Values<Format, BYTES>>(bits).lane[i]);
        if constexpr (IS_WEIGHTED<Format>) return wide * Wide(scale) * Wide(operands.weight(source));
        else return wide;
    };
    const u32 sources = operands.transfer.sources;
#pragma unroll
    for (int i = 0; i < LANES<Format, BYTES>; ++i) totals[i] = term(first_source, 0, i);

#pragma unroll 1
    for (u32 first = 1; first < sources; first += IN_FLIGHT) {
        Bits<BYTES> loaded[IN_FLIGHT];
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k) {
            if (first + k < sources) loaded[k] = operands[first + k];
        }
#pragma unroll
        for (int k = 0; k < IN_FLIGHT && first + k < sources; ++k) {
#pragma unroll
            for (int i = 0; i < LANES<Format, BYTES>; ++i) {
                totals[i] = Operator::apply(totals[i], term(loaded[k], first + k, i));
            }
        }
    }
}

// Replaces each mean whose total is not finite with that of sources scaled by 2^-32.
template <class Format, int BYTES>
INLINE void redo_overflows(Values<Format, BYTES>& means, const Totals<Format, BYTES>& totals,
                           const Operands<BYTES>& operands) {
    const auto is_finite = [&](int i) { return totals[i] * 0 == 0; };
    bool are_finite = true;
#pragma unroll
    for (int i = 0; i < LANES<Format, BYTES>; ++i) are_finite &= is_finite(i);
    if (are_finite) return;

    constexpr float SCALE = 0x1p-32f;
    Totals<Format, BYTES> scaled;
    accumulate<Format, Sum, BYTES, 1>(scaled, operands, operands[0], SCALE);
#pragma unroll
    for (int i = 0; i < LANES<Format, BYTES>; ++i) {
        if (!is_finite(i)) means.lane[i] = Format::narrow(scaled[i], operands.transfer.divisor, SCALE);
    }
}

// Folds the BYTES bytes at `offset` in each source, and writes them to each destination.
template <class Format, class Operator, int BYTES, int IN_FLIGHT>
INLINE void fold_at(const Transfer& transfer, const u64* addresses, u64 offset) {
    const Operands<BYTES> operands{transfer, addresses, offset};
    Bits<BYTES> result = operands[0];
    if (transfer.sources > 1) {
        Totals<Format, BYTES> totals;
        accumulate<Format, Operator, BYTES, IN_FLIGHT>(totals, operands, result, 1);
        Values<Format, BYTES> values;
#pragma unroll
        for (int i = 0; i < LANES<Format, BYTES>; ++i) {
            values.lane[i] = Format::narrow(totals[i], transfer.divisor);
        }
        if constexpr (CAN_OVERFLOW<Format>) redo_overflows<Format, BYTES>(values, totals, operands);
        result = bit_cast<Bits<BYTES>>(values);
    }
#pragma unroll 1
    for (u32 to = 0; to < transfer.destinations; ++to) operands[transfer.sources + to] = result;
}

// The grid's rows share out the transfers, and the threads of a row share out the elements.
template <class Format, class Operator, int IN_FLIGHT>
INLINE void run(const u64* table, u32 transfers) {
    constexpr int SIZE = sizeof(typename Format::Stored);
    const u64 thread = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    const u64 threads = u64(gridDim.x) * blockDim.x;
#pragma unroll 1
    for (u32 row = blockIdx.y; row < transfers; row += gridDim.y) {
        const Transfer transfer = reinterpret_cast<const Transfer*>(table)[row];
        const u64* addresses = table + transfer.operands;
        const u64 head = (0ull - addresses[0]) % 16;
#pragma unroll 1
        for (u64 i = thread; i < transfer.packs; i += threads) {
            fold_at<Format, Operator, 16, IN_FLIGHT>(transfer, addresses, head + i * 16);
        }
#pragma unroll 1
        for (u64 i = thread; i < transfer.singles; i += threads) {
            const u64 skipped = i * SIZE < head ? 0 : transfer.packs * 16;
            fold_at<Format, Operator, SIZE, 1>(transfer, addresses, i * SIZE + skipped);
        }
    }
}

// Without __grid_constant__, each thread would copy `table` to its stack.
#define KERNEL(name, in_flight, Operator, ...)                                    \
    extern "C" __global__ void name(const __grid_constant__ Table table,          \
                                    u64 spilled, u32 transfers) {                 \
        run<__VA_ARGS__, Operator, in_flight>(locate(table, spilled), transfers); \
    }

// Each source in flight repeats the operator's code, so only what training leans on gets several.
#define FLOAT_KERNELS(type, F)                   \
    KERNEL(sum_##type, 4, Sum, Float<F>)         \
    KERNEL(mean_##type, 4, Sum, Divided<F>)      \
    KERNEL(product_##type, 1, Product, Float<F>) \
    KERNEL(min_##type, 1, Min, Float<F>)         \
    KERNEL(max_##type, 1, Max, Float<F>)

#define ORDERED_KERNELS(T, Exact)                \
    KERNEL(mean_##T, 1, Sum, Averaged<T, Exact>) \
    KERNEL(min_##T, 1, Min, Integer<T>)          \
    KERNEL(max_##T, 1, Max, Integer<T>)

// These give the same bits with a sign as without. W is unsigned, so that it wraps.
#define SIGNLESS_KERNELS(T, W)                     \
    KERNEL(sum_##T, 1, Sum, Integer<T, W>)         \
    KERNEL(product_##T, 1, Product, Integer<T, W>) \
    KERNEL(and_##T, 1, And, Integer<T>)            \
    KERNEL(or_##T, 1, Or, Integer<T>)              \
    KERNEL(xor_##T, 1, Xor, Integer<T>)

FLOAT_KERNELS(f32, F32)
FLOAT_KERNELS(f64, F64)
FLOAT_KERNELS(f16, F16)
FLOAT_KERNELS(bf16, Bf16)

ORDERED_KERNELS(i8, i32)
ORDERED_KERNELS(i16, i32)
ORDERED_KERNELS(i32, i64)
ORDERED_KERNELS(i64, Halves)
ORDERED_KERNELS(u8, u32)
ORDERED_KERNELS(u16, u32)
ORDERED_KERNELS(u32, u64)
ORDERED_KERNELS(u64, Halves)

SIGNLESS_KERNELS(u8, u32)
SIGNLESS_KERNELS(u16, u32)
SIGNLESS_KERNELS(u32, u32)
SIGNLESS_KERNELS(u64, u64)
