/* AVX-512 VNNI, and Intel's tile unit for products with several tokens. */
#define ABREAST 2
#define FAR_AHEAD 8192
#include "x86_vnni.h"

#define TIER tk_amx
#define TIER_NAME "amx"
#define TILE_KERNEL "../tiers/tiles.h"

#include "../generic/tier.h"
