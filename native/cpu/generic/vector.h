/* Vector types of VECTOR_BYTES bytes, in the vector extension of GCC and Clang. A cast between them keeps the bits,
 * and a comparison gives -1 in the lanes where it holds. */
#include "../kernels.h"

#define INLINE static inline __attribute__((always_inline))
/* Loops over a tile are unrolled, so that its arrays become registers. Parameters that are marked `const` are
 * constants wherever an INLINE function is called: each value gets code of its own. */
#define unrolled_for _Pragma("GCC unroll 16") for
#define twice_unrolled_for _Pragma("GCC unroll 2") for

/* Floats; signed and unsigned 32-bit integers; signed and unsigned 16-bit ones. */
typedef float vf __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vi __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vu __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t vs __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t vw __attribute__((vector_size(VECTOR_BYTES)));

enum {
    LANES = VECTOR_BYTES / 4,       /* floats in a vector */
    PER_LINE = LINE / VECTOR_BYTES, /* vectors in a line, which holds 16 floats or one word of each row of a panel */
};

INLINE vi load(const void *p) {
    vi v;
    memcpy(&v, p, sizeof v);
    return v;
}

INLINE vf load_f32(const void *p) { return (vf)load(p); }
INLINE void store(void *p, vi v) { memcpy(p, &v, sizeof v); }
INLINE vf splat(float x) { return x - (vf){0}; } /* adding 0 would turn -0 into 0, and so cost an instruction */
INLINE vi splat_int(int32_t x) { return x + (vi){0}; }
INLINE vf to_floats(vi v) { return __builtin_convertvector(v, vf); }
INLINE vi choose(vi mask, vi yes, vi no) { return (mask & yes) | (~mask & no); }

/* The listed lanes of a and then b, both taken as integer vectors of `type`. */
#ifdef __clang__
#define SHUFFLE(type, a, b, ...) __builtin_shufflevector((type)(a), (type)(b), __VA_ARGS__)
#else
#define SHUFFLE(type, a, b, ...) __builtin_shuffle((type)(a), (type)(b), (type){__VA_ARGS__})
#endif

/* The signed halves of each 16-bit or 32-bit lane. */
INLINE vs low_bytes(vs v) { return (vs)((vw)v << 8) >> 8; }
INLINE vs high_bytes(vs v) { return v >> 8; }
INLINE vi low_words(vs v) { return (vi)((vu)v << 16) >> 16; }
INLINE vi high_words(vs v) { return (vi)v >> 16; }

/* Holds a sum in its register. Left alone, compilers regroup chains of integer additions into
 * trees, whose partial results spill. */
#if defined(__x86_64__) && !defined(TK_EMULATE)
#define PIN(v) __asm__("" : "+v"(v))
#elif defined(__aarch64__) && !defined(TK_EMULATE)
#define PIN(v) __asm__("" : "+w"(v))
#else
#define PIN(v) (void)0
#endif
