/* Each loop is written once and compiled twice: for any processor, and for AVX2 with F16C.
 * Both give the same bits. For that, every NaN result is the one positive quiet NaN: which payload
 * survives an addition depends on an operand order that the compiler is free to choose. */
#include "arithmetic.h"

#include <fenv.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define BLOCK_BYTES 128 /* of accumulators, few enough to stay in registers */

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#define TARGET_vector __attribute__((target("avx2,f16c")))
#else
#define TARGET_vector
#endif
#define TARGET_plain

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE float from_bfloat16(uint16_t bits) { return float_of((uint32_t)bits << 16); }

INLINE uint16_t to_bfloat16(float value) {
    uint32_t bits = bits_of(value);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

INLINE float from_float16(uint16_t bits) {
    uint32_t size = bits & 0x7fffu;
    uint32_t normal = (size << 13) + (size >= 0x7c00 ? 224u << 23 : 112u << 23);
    uint32_t subnormal = bits_of((float)(int32_t)size * 0x1p-24f);
    return float_of((uint32_t)(bits & 0x8000u) << 16 | (size < 0x400 ? subnormal : normal));
}

INLINE uint16_t to_float16(float value) {
    uint32_t bits = bits_of(value), size = bits & 0x7fffffffu;
    uint32_t normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    /* Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding. */
    uint32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
    uint32_t half = size < bits_of(0x1p-14f) ? subnormal : normal;
    half = size >= bits_of(0x1p16f) ? 0x7c00 : half;
    half = size > bits_of(INFINITY) ? 0x7e00 : half;
    return (uint16_t)((bits >> 16 & 0x8000) | half);
}

/* A format moves `width` elements between memory and accumulators. */
#define FORMAT(name, Stored, Wide, widen, narrow)                                                            \
    INLINE void load_##name(Wide *to, const char *from, size_t width) {                                      \
        for (size_t i = 0; i < width; i++) {                                                                 \
            Stored stored;                                                                                   \
            memcpy(&stored, from + i * sizeof stored, sizeof stored);                                        \
            to[i] = widen(stored);                                                                           \
        }                                                                                                    \
    }                                                                                                        \
    INLINE void store_##name(char *to, const Wide *from, size_t width) {                                     \
        for (size_t i = 0; i < width; i++) {                                                                 \
            Stored stored = narrow(from[i]);                                                                 \
            memcpy(to + i * sizeof stored, &stored, sizeof stored);                                          \
        }                                                                                                    \
    }

#define SAME(x) (x)
FORMAT(float16, uint16_t, float, from_float16, to_float16)
FORMAT(bfloat16, uint16_t, float, from_bfloat16, to_bfloat16)
FORMAT(float32, float, float, SAME, SAME)
FORMAT(float64, double, double, SAME, SAME)

#ifdef __x86_64__
TARGET_vector INLINE void load_f16c(float *to, const char *from, size_t width) {
    size_t i = 0;
    for (; i + 8 <= width; i += 8)
        _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128((const void *)(from + 2 * i))));
    load_float16(to + i, from + 2 * i, width - i);
}

TARGET_vector INLINE void store_f16c(char *to, const float *from, size_t width) {
    size_t i = 0;
    for (; i + 8 <= width; i += 8)
        _mm_storeu_si128((void *)(to + 2 * i),
                         _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
    store_float16(to + 2 * i, from + i, width - i);
}
#else
FORMAT(f16c, uint16_t, float, from_float16, to_float16)
#endif

#define LOOP(variant, name, format, itemsize, Wide, combine, finish)                                         \
    TARGET_##variant INLINE void name##_##variant##_block(char *out, const char *const *sources, int n,      \
                                                          size_t at, size_t width) {                         \
        Wide total[BLOCK_BYTES / sizeof(Wide)], next[BLOCK_BYTES / sizeof(Wide)];                            \
        load_##format(total, sources[0] + at, width);                                                        \
        for (int member = 1; member < n; member++) {                                                         \
            load_##format(next, sources[member] + at, width);                                                \
            for (size_t i = 0; i < width; i++) total[i] = (Wide)combine(total[i], next[i]);                  \
        }                                                                                                    \
        for (size_t i = 0; i < width; i++) total[i] = finish(total[i]);                                      \
        store_##format(out, total, width);                                                                   \
    }                                                                                                        \
    TARGET_##variant static void name##_##variant(char *out, const char *const *sources, int n,              \
                                                  size_t offset, size_t count) {                             \
        const size_t width = BLOCK_BYTES / sizeof(Wide), rest = count % width, whole = count - rest;         \
        for (size_t i = 0; i < whole; i += width)                                                            \
            name##_##variant##_block(out + i * itemsize, sources, n, offset + i * itemsize, width);          \
        if (rest)                                                                                            \
            name##_##variant##_block(out + whole * itemsize, sources, n, offset + whole * itemsize, rest);   \
    }

#define LOOPS(name, format, vector_format, ...)                                                              \
    LOOP(plain, name, format, __VA_ARGS__)                                                                   \
    LOOP(vector, name, vector_format, __VA_ARGS__)

#define ADD(a, b) ((a) + (b))
#define LESSER(a, b) ((b) < (a) ? (b) : (a))
#define GREATER(a, b) ((b) > (a) ? (b) : (a))
#define LESSER_OR_NAN(a, b) ((b) != (b) ? (b) : LESSER(a, b))
#define GREATER_OR_NAN(a, b) ((b) != (b) ? (b) : GREATER(a, b))
#define ONE_NAN(x) ((x) != (x) ? NAN : (x))
#define DIVIDE(x) ONE_NAN((x) / n)

#define FLOAT(name, vector_format, itemsize, Wide)                                                           \
    LOOPS(sum_##name, name, vector_format, itemsize, Wide, ADD, ONE_NAN)                                     \
    LOOPS(mean_##name, name, vector_format, itemsize, Wide, ADD, DIVIDE)                                     \
    LOOPS(min_##name, name, vector_format, itemsize, Wide, LESSER_OR_NAN, ONE_NAN)                           \
    LOOPS(max_##name, name, vector_format, itemsize, Wide, GREATER_OR_NAN, ONE_NAN)

#define ORDERED(name)                                                                                        \
    FORMAT(name, name##_t, name##_t, SAME, SAME)                                                             \
    LOOPS(min_##name, name, name, sizeof(name##_t), name##_t, LESSER, SAME)                                  \
    LOOPS(max_##name, name, name, sizeof(name##_t), name##_t, GREATER, SAME)

/* Signed sums use the unsigned loop, which gives the same bits and may wrap. */
#define INTEGERS(bits)                                                                                       \
    ORDERED(int##bits)                                                                                       \
    ORDERED(uint##bits)                                                                                      \
    LOOPS(sum_##bits, uint##bits, uint##bits, (bits / 8), uint##bits##_t, ADD, SAME)

FLOAT(float16, f16c, 2, float)
FLOAT(bfloat16, bfloat16, 2, float)
FLOAT(float32, float32, 4, float)
FLOAT(float64, float64, 8, double)
INTEGERS(8)
INTEGERS(16)
INTEGERS(32)
INTEGERS(64)

#define BOTH(name) {name##_plain, name##_vector}
#define FLOAT_ROW(name, itemsize)                                                                            \
    {                                                                                                        \
        #name, itemsize, { BOTH(sum_##name), BOTH(mean_##name), BOTH(min_##name), BOTH(max_##name) }         \
    }
#define INTEGER_ROW(name, bits)                                                                              \
    {                                                                                                        \
        #name, bits / 8, { BOTH(sum_##bits), {NULL, NULL}, BOTH(min_##name), BOTH(max_##name) }              \
    }

static const char *const OPS[OP_COUNT] = {"sum", "mean", "min", "max"};

static const struct {
    const char *name;
    size_t itemsize;
    Loop *loops[OP_COUNT][2];
} DTYPES[] = {
    FLOAT_ROW(float32, 4),
    FLOAT_ROW(bfloat16, 2),
    FLOAT_ROW(float16, 2),
    FLOAT_ROW(float64, 8),
    INTEGER_ROW(int8, 8),
    INTEGER_ROW(uint8, 8),
    INTEGER_ROW(int16, 16),
    INTEGER_ROW(uint16, 16),
    INTEGER_ROW(int32, 32),
    INTEGER_ROW(uint32, 32),
    INTEGER_ROW(int64, 64),
    INTEGER_ROW(uint64, 64),
    {"bool", 1, {[OP_MIN] = BOTH(min_uint8), [OP_MAX] = BOTH(max_uint8)}},
};

static bool has_vector_instructions;

/* Once, as CPUID traps to the hypervisor in a virtual machine. */
__attribute__((constructor)) static void inspect_processor(void) {
#ifdef __x86_64__
    unsigned a, b, c, d;
    __builtin_cpu_init();
    has_vector_instructions =
        __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
#endif
}

bool find_reduction(const char *dtype, const char *op, bool vector, Reduction *found) {
    for (size_t d = 0; d < sizeof DTYPES / sizeof *DTYPES; d++) {
        if (strcmp(dtype, DTYPES[d].name)) continue;
        for (int o = 0; o < OP_COUNT; o++) {
            if (strcmp(op, OPS[o])) continue;
            Loop *loop = DTYPES[d].loops[o][vector && has_vector_instructions];
            *found = (Reduction){DTYPES[d].name, OPS[o], DTYPES[d].itemsize, loop};
            return loop != NULL;
        }
    }
    return false;
}

/* Frameworks flush subnormals to zero on some threads. Ranks must agree whichever thread calls. */
void reduce(const Reduction *how, char *out, const char *const *sources, int n, size_t offset, size_t bytes) {
#ifdef __x86_64__
    const unsigned saved = _mm_getcsr();
    const bool unusual = (saved & ~_MM_EXCEPT_MASK) != _MM_MASK_MASK;
    if (unusual) _mm_setcsr(_MM_MASK_MASK);
    how->loop(out, sources, n, offset, bytes / how->itemsize);
    if (unusual) _mm_setcsr(saved);
#else
    fenv_t saved;
    fegetenv(&saved);
    fesetenv(FE_DFL_ENV);
    how->loop(out, sources, n, offset, bytes / how->itemsize);
    fesetenv(&saved);
#endif
}
