/* The kernel tables of this build, best first. setup.py gives RP_TARGETS an X(name) for each. */
#pragma once

#include "kernels.h"

#define X(name) extern const rp_kernels rp_target_##name;
RP_TARGETS
#undef X

#define X(name) &rp_target_##name,
static const rp_kernels *const rp_targets[] = {RP_TARGETS NULL};
#undef X
