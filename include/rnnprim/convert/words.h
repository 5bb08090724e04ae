/* Copies of 32-bit words that are too few or too far apart for whole vectors. They go in fours,
 * which every ISA has a register for. */
#pragma once

#include "../isa/vector.h"

typedef uint32_t four __attribute__((vector_size(16)));

#ifdef __clang__
#define PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICK(a, b, ...) __builtin_shuffle(a, b, (four){__VA_ARGS__})
#endif

INLINE four load_four(const char *p) {
    four words;
    memcpy(&words, p, sizeof words);
    return words;
}

INLINE void store_four(char *p, four words) { memcpy(p, &words, sizeof words); }

/* Dense columns to dense rows, both of four or more, in squares; the last ones overlap. */
INLINE void transpose_words(rp_view to, rp_view from) {
    const ptrdiff_t down = to.row_stride, across = from.column_stride;
    for (ptrdiff_t i = 0; i < to.rows; i += 4)
        for (ptrdiff_t j = 0; j < to.columns; j += 4) {
            const ptrdiff_t row = min(i, to.rows - 4), column = min(j, to.columns - 4);
            const char *in = from.data + 4 * row + column * across;
            char *out = to.data + row * down + 4 * column;
            const four a = load_four(in), b = load_four(in + across);
            const four c = load_four(in + 2 * across), d = load_four(in + 3 * across);
            const four low_ab = PICK(a, b, 0, 4, 1, 5), high_ab = PICK(a, b, 2, 6, 3, 7);
            const four low_cd = PICK(c, d, 0, 4, 1, 5), high_cd = PICK(c, d, 2, 6, 3, 7);
            store_four(out, PICK(low_ab, low_cd, 0, 1, 4, 5));
            store_four(out + down, PICK(low_ab, low_cd, 2, 3, 6, 7));
            store_four(out + 2 * down, PICK(high_ab, high_cd, 0, 1, 4, 5));
            store_four(out + 3 * down, PICK(high_ab, high_cd, 2, 3, 6, 7));
        }
}

/* One row with any strides. Every second word is common: it is one part of complex numbers. */
INLINE void copy_words(char *to, ptrdiff_t to_step, const char *from, ptrdiff_t from_step,
                       ptrdiff_t count) {
    if (to_step == 4 && from_step == 8) /* the second load ends with the last word that is wanted */
        for (; count >= 4; count -= 4, to += 16, from += 32)
            store_four(to, PICK(load_four(from), load_four(from + 12), 0, 2, 5, 7));
    for (; count >= 4; count -= 4, to += 4 * to_step, from += 4 * from_step) {
        UNROLL
        for (int k = 0; k < 4; k++) memcpy(to + k * to_step, from + k * from_step, 4);
    }
    for (; count > 0; count--, to += to_step, from += from_step) memcpy(to, from, 4);
}

#undef PICK
