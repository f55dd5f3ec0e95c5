/* The x86 intrinsics; with TK_EMULATE, SIMDe's portable versions, for testing absent tiers. */
#ifdef TK_EMULATE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>
#undef _mm512_madd_epi16 /* SIMDe 0.7 gives this alias the masked form's arguments */
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#undef _mm512_dpwssd_epi32 /* and lacks this */
#define _mm512_dpwssd_epi32(sum, a, b) _mm512_add_epi32(sum, _mm512_madd_epi16(a, b))
#else
#include <immintrin.h>
#endif

#define DOT_PAIRS
