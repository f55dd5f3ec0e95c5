/* AVX-512 VNNI as AMD's Zen 4 runs it: a two-register permute is as quick as a dot product,
 * and the hardware prefetcher does best when software stays close behind the loads. */
#define AHEAD 512
#include "x86_vnni.h"

#define TIER tk_avx512_zen
#define TIER_NAME "avx512-zen"
#define BASE3
#define PERMUTE_KERNEL "../tiers/permute.h"

#include "../generic/tier.h"
