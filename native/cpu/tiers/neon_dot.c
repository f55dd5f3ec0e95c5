#include "arm_dot.h"

#define TIER tk_neon_dot
#define TIER_NAME "neon-dot"

#include "../generic/tier.h"
