/* What each precision's header supplies. RP_DOTS in kernels.h has the row that describes it.
 *
 * A group of weights is multiplied in NAME_PARTS parts, one or two. For each part, the left operand
 * has one 32-bit word, which is broadcast, and `weights` gives a vector of columns. */
#pragma once

#include "../convert/convert.h"

/* A precision uses one of the two. Casts on a running sum would cost GCC a register copy each. */
typedef struct {
    vec real[TILE_SUMS];
    ivec integer[TILE_SUMS];
} dot_sums;

/* The tile inlines the first two. In a scaled precision, their vectors hold integers. */
typedef struct {
    vec (*weights)(const char *group, int part);
    void (*add)(dot_sums *sums, int i, vec word, vec weights);
    vec (*unpack)(const char *group, int k); /* the k-th weight of each column */
    /* Stores one vector of columns of f32 rows. A float precision raises `peak` to them. */
    ivec (*store)(char *group, const char *rows, ptrdiff_t stride, ptrdiff_t count, ivec peak);
    /* Or this does all of `pack`. */
    ivec (*pack)(const rp_matrix *to, ptrdiff_t row, ptrdiff_t column, const rp_view *from,
                 const float *multipliers);
    /* Makes the left operand. Each row has room for its depth in f32, rounded up to whole panels,
     * and for two panels at least. It may be that of `from` itself. */
    void (*narrow)(const rp_operand *to, const rp_view *from, const rp_format *fixed);
    /* A scaled precision that leaps: narrows one row as `narrow` does if it finds this scale. */
    void (*narrow_by)(const rp_operand *to, const rp_view *from, float scale);
    vec (*word)(const char *p); /* loads a word, where `add` has no need of it in every lane */
    bool takes_register;        /* `add` forms its products in one */
} dot_code;

#define UNUSED __attribute__((unused))
