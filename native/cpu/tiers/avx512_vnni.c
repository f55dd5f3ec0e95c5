#include "x86_vnni.h"

#define TIER tk_avx512_vnni
#define TIER_NAME "avx512-vnni"

#include "../generic/tier.h"
