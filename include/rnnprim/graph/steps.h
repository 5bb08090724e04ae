/* The table of graph kernels that each target exports, and the types of their arguments. */
#pragma once

#include "../kernels.h"

/* The operations of a vector program, under NumPy's names where it has them. A comparison gives a
 * boolean. FIRST_SECOND is (a first b) second c, and rounds twice, so that joining two operations
 * into one changes no bit. The last row is for integers alone. */
/* clang-format off */
#define RP_OPERATIONS(X) \
    X(load) X(copy) X(add) X(subtract) X(multiply) X(divide) X(fmod) X(maximum) X(minimum) X(less) \
    X(less_equal) X(equal) X(not_equal) X(where) X(absolute) X(floor) X(rint) X(sqrt) X(exp) \
    X(expm1) X(log) X(tanh) X(logistic) X(erf) X(add_add) X(add_multiply) X(subtract_multiply) \
    X(multiply_add) X(multiply_subtract) X(multiply_from) X(multiply_multiply) \
    X(subtract_subtract) X(maximum_minimum) X(bitwise_and) X(bitwise_or) X(bitwise_xor) \
    X(to_float) X(to_integer) X(from_half) X(to_half) X(sin) X(cos) X(arctan) X(float_power) \
    X(gradual_logistic) X(fused_multiply_add) X(hard_swish) X(leaky_relu) \
    X(convert) X(truncate_divide) X(power) X(real_power)
/* The types of elements. Those of one word come first, and a boolean is a uint8 of 0 or 1. */
#define RP_ELEMENTS(X) \
    X(float32) X(int32) X(uint32) X(int64) X(uint64) X(int8) X(uint8) X(int16) X(uint16)
#define RP_ELEMENT_NUMBER(name) RP_AS_##name,
enum { RP_IN_WORDS = -1, RP_ELEMENTS(RP_ELEMENT_NUMBER) };
#define RP_ELEMENT_NAMES RP_ELEMENTS(RP_OPERATION_NAME)
#define RP_OPERATION_NUMBER(name) RP_DO_##name,
#define RP_OPERATION_NAME(name) #name " "
enum { RP_OPERATIONS(RP_OPERATION_NUMBER) };
#define RP_OPERATION_NAMES RP_OPERATIONS(RP_OPERATION_NAME)
/* clang-format on */

enum {
    RP_MAX_AXES = 64,
    RP_REGISTERS = 64,          /* of a vector program; each holds a tile */
    RP_REGISTER_FLOATS = 16384, /* in all of them together */
    RP_HELD = -2,               /* the base of sums that a step holds in its scratch */
    RP_DEPTHWISE_RUN = 8,       /* outputs at a time: enough chains to hide their latency */
};

/* Where an array is. A run has a table of bases: the inputs and outputs, the slots of the arena,
 * and the current step of each loop's sequences. */
typedef struct {
    ptrdiff_t base, offset;
    ptrdiff_t padded;    /* a vector may be read from any element on, even the last */
    ptrdiff_t strides[]; /* bytes, for each axis of the walk */
} rp_place;

/* Arrays that a step goes through together. It takes the last two axes as a matrix. */
typedef struct {
    ptrdiff_t rank; /* 2 or more */
    const ptrdiff_t *shape, *places;
} rp_walk;

/* register[out] = operation(register[a], ...), which also goes to the place `store` unless that is
 * -1. A load reads the place `a`, and one that stores has no register.
 *
 * A register has a word for each element, extended by its sign if it has one, or else two words.
 * The result is of `type`. Operands of the type `given` are widened to 64 bits; RP_IN_WORDS takes
 * the words as they are. */
typedef struct {
    int32_t operation, out, a, b, c, store, type, given;
} rp_instruction;

/* A vector program, run over tiles of the walk's matrices. */
typedef struct {
    rp_walk walk;
    const rp_instruction *code;
    ptrdiff_t length, tile_rows, tile_columns, register_bytes;
} rp_map;

/* One axis of a picture, and `count` outputs along it. Tap k of output i reads the position
 * start + i * stride + k * dilation, and zero if that is outside the picture. */
typedef struct {
    ptrdiff_t size, pitch; /* positions, and bytes from one to the next */
    ptrdiff_t taps, stride, dilation, start, count;
} rp_axis;

/* The windows of a block of outputs. Channels are dense, and a vector may be read from any. */
typedef struct {
    const char *data;
    ptrdiff_t channels;
    rp_axis down, across;
} rp_windows;

/* Scratch with a row of whole vectors at data + i * outer + j * inner, and a spare one at its end.
 * It holds a pixel for each line i and column j, or element i of each tile j. */
typedef struct {
    float *data;
    ptrdiff_t outer, inner;
} rp_grid;

/* `count` dense matrices of `rows` rows, one after the other. */
typedef struct {
    const float *values;
    ptrdiff_t count, rows;
} rp_tables;

typedef struct rp_graph_kernels {
    /* Tiles first to last, counted along the columns, then the rows, then the other axes. */
    void (*map)(const rp_map *, const rp_kernels *, const uintptr_t *bases, ptrdiff_t first,
                ptrdiff_t last);
    /* Folds each row of `from`, whose rows or columns are dense, into one of the elements at `to`.
     * The type is float32, int32 or int64. */
    void (*reduce)(int operation, int type, char *to, const rp_view *from);
    /* The program on part of a matrix of its walk, from `index` on. Its place at RP_HELD is
     * `held`, and `tile_columns` bounds a tile's elements. */
    void (*map_held)(const rp_map *, const rp_kernels *, const uintptr_t *bases,
                     const ptrdiff_t *index, const rp_view *held);
    /* Gives each pixel its window, tap by tap. */
    void (*gather_windows)(const rp_grid *to, const rp_windows *);
    /* The two halves of Winograd's way. The first counts the tiles. The second writes whole tiles,
     * and tells whether they are finite. */
    ptrdiff_t (*spread_tiles)(const rp_grid *to, const rp_windows *);
    bool (*join_tiles)(const rp_grid *to, const rp_grid *from, const rp_windows *,
                       const float *bias, ptrdiff_t filters);
    /* Writes whole runs of pixels. The weights' rows are the bias, and then each tap. */
    void (*depthwise)(const rp_grid *to, const rp_windows *, const rp_rows *weights);
    /* Each row is the sum or the maximum, from the lowest finite float on, of the next pixels. */
    void (*pool)(int operation, const rp_view *to, const rp_grid *from, ptrdiff_t height,
                 ptrdiff_t width);
    /* Each row, of RP_PANEL columns or more, has an index into each table and sums those rows. */
    void (*look_up)(const rp_view *to, const rp_tables *, const int64_t *indices);
} rp_graph_kernels;

static inline const rp_place *rp_place_of(const rp_walk *walk, ptrdiff_t number) {
    return (const rp_place *)(walk->places + number * (3 + walk->rank));
}

/* The index along each outer axis of the walk's matrix with this number. */
static inline void rp_unravel(const rp_walk *walk, size_t number, ptrdiff_t *index) {
    for (ptrdiff_t axis = walk->rank - 3; axis > 0; number /= walk->shape[axis--])
        index[axis] = number % walk->shape[axis];
    index[0] = number;
}

static inline rp_view rp_matrix_at(const rp_walk *walk, ptrdiff_t number, const uintptr_t *bases,
                                   const ptrdiff_t *index) {
    const rp_place *place = rp_place_of(walk, number);
    const ptrdiff_t row = walk->rank - 2, *strides = place->strides;
    uintptr_t address = bases[place->base] + place->offset;
    for (ptrdiff_t axis = 0; axis < row; axis++) address += index[axis] * strides[axis];
    return (rp_view){(char *)address, walk->shape[row], walk->shape[row + 1],
                     strides[row],    strides[row + 1], {RP_F32, 1, 0}};
}
