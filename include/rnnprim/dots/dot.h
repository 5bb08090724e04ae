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
    /* A float precision stores one vector of columns of f32 rows, and raises `peak` to them. */
    ivec (*store)(char *group, const char *rows, ptrdiff_t stride, ptrdiff_t count, ivec peak);
    /* A scaled one does all of `pack`. */
    ivec (*pack)(const rp_matrix *to, ptrdiff_t row, ptrdiff_t column, const rp_view *from,
                 const float *multipliers);
    /* Makes one row of the left operand. It has room for its depth in f32, rounded up to whole
     * panels, and for two panels at least. It may be `from` itself. */
    void (*narrow)(char *to, const float *from, ptrdiff_t depth, rp_row_terms *terms,
                   const rp_format *fixed);
} dot_code;

#define UNUSED __attribute__((unused))
