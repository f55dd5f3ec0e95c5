/* Which tiers this processor runs. Built for the baseline target, like all files but the tiers. */
#include "engine.h"

extern const tk_tier tk_portable, tk_avx2, tk_avx_vnni, tk_avx512, tk_avx512_vnni, tk_avx512_zen, tk_amx;
extern const tk_tier tk_neon, tk_neon_dot, tk_neon_i8mm;

/* CMakeLists.txt says which are built. */
const tk_tier *const tk_tiers[] = {
    &tk_portable,
#ifdef TK_X86_TIERS
    &tk_avx2,     &tk_avx_vnni, &tk_avx512, &tk_avx512_vnni, &tk_avx512_zen, &tk_amx,
#endif
#ifdef TK_ARM_TIERS
    &tk_neon,     &tk_neon_dot, &tk_neon_i8mm,
#endif
};

#if defined(TK_X86_TIERS) && !defined(TK_EMULATE)
#include <cpuid.h>

static int has(unsigned word, unsigned bits) { return (word & bits) == bits; }

/* Linux saves tiles only for a process that has asked. It refuses if a signal stack is too small for them. */
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>

enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
static int tiles_allowed(void) { return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0; }
#else
static int tiles_allowed(void) { return 0; }
#endif

static int runs(const tk_tier *tier) {
    unsigned a, b, c, d, saved, unused;
    if (tier == &tk_portable) return 1;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return 0;
    /* The operating system must save the wide registers too: XCR0 bits 1-2, and 5-7 for AVX-512. */
    __asm__("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
    if (!has(saved, 0x06) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, bit_AVX2)) return 0;
    if (tier == &tk_avx2) return 1;
    enum { AVX_VNNI = 1 << 4 }; /* in leaf 7's second part, if `a` says that there is one */
    if (tier == &tk_avx_vnni) return a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && has(a, AVX_VNNI);
    if (!has(saved, 0xE0) || !has(b, bit_AVX512F | bit_AVX512BW)) return 0;
    enum { AMX_TILE = 1 << 24, AMX_INT8 = 1 << 25 };
    if (tier == &tk_amx) return has(c, bit_AVX512VNNI) && has(d, AMX_TILE | AMX_INT8) && tiles_allowed();
    if (tier != &tk_avx512_zen) return tier == &tk_avx512 || has(c, bit_AVX512VNNI);
    /* Intel's processors have these instructions too, but permute at half the speed. */
    return has(c, bit_AVX512VNNI | bit_AVX512VBMI) && __get_cpuid(0, &a, &b, &c, &d) && b == signature_AMD_ebx;
}

#elif defined(TK_ARM_TIERS) && !defined(TK_EMULATE) && defined(__linux__)
#include <sys/auxv.h>

static int runs(const tk_tier *tier) {
    enum { I8MM = 1 << 13 }; /* HWCAP2_I8MM, which older headers lack */
    if (tier == &tk_neon_i8mm && !(getauxval(AT_HWCAP2) & I8MM)) return 0;
    return tier == &tk_portable || tier == &tk_neon || (getauxval(AT_HWCAP) & HWCAP_ASIMDDP);
}

#elif defined(TK_ARM_TIERS) && !defined(TK_EMULATE) /* only what the baseline has */
static int runs(const tk_tier *tier) {
#ifndef __ARM_FEATURE_DOTPROD
    if (tier == &tk_neon_dot) return 0;
#endif
    return tier != &tk_neon_i8mm;
}

#else /* emulated tiers, or the portable one alone */
static int runs(const tk_tier *tier) { return 1; }
#endif

EXPORT const char *tk_tier_name(int tier) {
    return (size_t)tier < sizeof tk_tiers / sizeof *tk_tiers ? tk_tiers[tier]->name : NULL;
}

EXPORT int tk_tier_runs(int tier) { return runs(tk_tiers[tier]); }
