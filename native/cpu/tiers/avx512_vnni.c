/* AVX-512 VNNI as Intel runs it: a core multiplies two vectors in a cycle, but loads little more than one. */
#define ABREAST 2
#include "x86_vnni.h"

#define TIER tk_avx512_vnni
#define TIER_NAME "avx512-vnni"

#include "../generic/tier.h"
