/* Byte dot products, and Arm's 8-bit matrix products for steps of several tokens. */
#include "arm_dot.h"

#define TIER tk_neon_i8mm
#define TIER_NAME "neon-i8mm"
#define TILE_KERNEL "../tiers/mmla.h"

#include "../generic/tier.h"
