/* Brings in the ISA that a kernel source is being compiled for. setup.py compiles each target.c
 * once for each ISA, with RP_TARGET set to its name. */
#pragma once

#define TEXT(x) #x
#define QUOTE(x) TEXT(x)
#define JOIN(a, b) a##b
#define JOIN_VALUES(a, b) JOIN(a, b)
#define NAMED(prefix) JOIN_VALUES(prefix, RP_TARGET)

/* clang-format off */
#include QUOTE(isa/RP_TARGET.h)
/* clang-format on */
