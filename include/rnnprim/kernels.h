/* The table of kernels that each target exports, and the types of their arguments. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum {
    RP_F32,
    RP_BF16,
    RP_F16,
    RP_U8,
    RP_S8,
    RP_S32,
    RP_S16 /* only when packed */
} rp_type;

/* What the loops need to know of a precision. dots/NAME.h has its arithmetic. */
typedef struct {
    const char *name;
    rp_type type;   /* of a stored weight */
    int group;      /* a panel holds this many consecutive weights of a column side by side */
    bool narrows;   /* the left operand has to pass through `narrow` */
    bool scaled;    /* sums are int32, with a scale for each row of a and each column of b */
    bool has_zeros; /* it takes zero points, so that b has `column_sums` and `excess` */
    float overflow; /* the least magnitude that a weight cannot have; 0 if there is none */
    int max_depth;  /* of a product whose sums are to be exact; 0 if there is no limit */
    int max_norm;   /* the L2 norm that a stored column may have; 0 if there is no limit */
} rp_dot;

/* clang-format off */
#define RP_DOTS(X) \
    X(F32, f32, .type = RP_F32, .group = 1) \
    X(BF16, bf16, .type = RP_BF16, .group = 2, .narrows = true, .overflow = 0x1.ffp127f) \
    X(F16, f16, .type = RP_F16, .group = 1, .overflow = 65520) \
    X(INT8, int8, .type = RP_S8, .group = 4, .narrows = true, .scaled = true, .has_zeros = true, \
      .max_depth = (1 << 17) - 1) \
    X(INT16, int16, .type = RP_S16, .group = 2, .narrows = true, .scaled = true, \
      .overflow = 0x1p100f, .max_norm = 46340)

#define RP_DOT_NUMBER(NAME, ...) RP_DOT_##NAME,
#define RP_DOT_ROW(NAME, lower, ...) {.name = #lower, __VA_ARGS__},
typedef enum { RP_DOTS(RP_DOT_NUMBER) RP_PRECISIONS } rp_precision;
static const rp_dot rp_dots[] = {RP_DOTS(RP_DOT_ROW)};
/* clang-format on */

/* An element type. The 8-bit ones hold q = round(value * multiplier + shift), saturated. */
typedef struct {
    rp_type type;
    float multiplier, shift;
} rp_format;

/* A matrix in the caller's memory, with any strides (in bytes) and any alignment. */
typedef struct {
    char *data;
    ptrdiff_t rows, columns, row_stride, column_stride;
    rp_format format;
} rp_view;

/* Rows of f32 in the library's memory, each padded to whole granules. `stride` counts floats. */
typedef struct {
    float *data;
    ptrdiff_t stride;
} rp_rows;

enum {
    RP_PANEL = 16,   /* columns of a panel: one cache line of f32 for each step along the depth */
    RP_MAX_GATES = 4 /* activations that one cell applies to products */
};

/* The right operand of a product, packed as panels of RP_PANEL columns by the whole depth. */
typedef struct {
    rp_precision precision;
    ptrdiff_t depth, columns; /* columns: whole granules */
    char *data;
    ptrdiff_t panel_stride, group_stride; /* bytes; other strides let plain rows serve unpacked */
    /* One for each column, where the precision has them. */
    float *scales;        /* the value of one step */
    int32_t *column_sums; /* of the stored values */
    int32_t *excess;      /* what the ISA's encoding adds to a sum */
    int32_t *zeros;       /* zero points, or NULL */
} rp_matrix;

/* s8 weights in the caller's memory: dense rows or, with a `block` (a power of two, RP_PANEL or
 * more), blocks of that many columns. A block runs along the depth in groups of four rows, each of
 * which holds a column's four values side by side. Padding is zero. */
typedef struct {
    char *data;
    ptrdiff_t columns, block;
    ptrdiff_t stride;     /* bytes from one row, or block, to the next */
    int32_t *column_sums; /* of each column, padded to whole panels and blocks */
} rp_s8_matrix;

/* What a scaled product needs to know of one row of its left operand. */
typedef struct {
    float scale;  /* the value of one step */
    float offset; /* added to each stored value, when the result is f32 */
    int32_t zero; /* subtracted from each stored value, exactly */
    int32_t sum;  /* of the stored values; for a b that has zero points */
    int32_t excess;
} rp_row_terms;

/* The left operand of a product: f32 rows, or what `narrow` made of them. */
typedef struct {
    rp_rows rows;
    rp_row_terms *terms; /* in a scaled precision */
    bool coarse;    /* scaled: `narrow` takes its scales from a grid, so that they seldom move */
    bool has_zeros; /* int8: `narrow` gives each row a zero point, and its sum */
} rp_operand;

/* Memory that will be wanted soon, as `runs` of `bytes` each. A product leaves the memory system
 * idle, so it fetches a few of these lines between its tiles. */
typedef struct {
    uintptr_t start;
    ptrdiff_t runs, bytes, stride, done;
} rp_prefetch;
enum { RP_PREFETCHES = 4 };

/* c[:, first:last] = start[:, first:last] + a · b[:, first:last], summed in order of depth. */
typedef struct {
    rp_operand a;
    const rp_matrix *b;
    rp_rows start; /* NULL for zero; a stride of 0 makes it a bias; may be c */
    rp_rows c;
    rp_prefetch *prefetches; /* RP_PREFETCHES of them, the most urgent first, or NULL */
    ptrdiff_t rows;
    ptrdiff_t first, last; /* in whole granules */
    /* Floats: if not 0, first:last is one panel, and stands for that panel of this many gates. */
    ptrdiff_t gates, gate_stride;
    ptrdiff_t head, tail; /* floats: steps of the depth to leave out, with cuts between groups */
    ptrdiff_t a_step;     /* f32 and f16: bytes from one column of a to the next; 0 if dense */
    bool add;             /* sum from zero and add that to c; ignores `start` */
    bool last_first;      /* visit the last panels first: the call before left them in cache */
    bool offsets;         /* int8: apply offsets and zero points */
    bool integer;         /* scaled: c holds int32, and scales are ignored */
} rp_gemm;

/* How the columns of a product are dealt among tiles, kept from step to step. Start from zeros. */
typedef struct {
    int rows, panels_in_all, precision; /* what it was planned for */
    int tiles, panels, wider;           /* the first `wider` tiles have one panel more */
} rp_tiling;

/* c = a · b, or with `adds` c + a · b, all in f32. */
typedef void (*rp_thin)(const rp_view *c, const rp_view *a, const rp_view *b, int adds);
enum { RP_THIN_ROWS = 4 }; /* that share one reading of b */

typedef enum { RP_LOGISTIC, RP_TANH, RP_RELU, RP_HARD_SIGMOID, RP_LINEAR } rp_function;

typedef struct {
    rp_function function;
    float slope; /* of relu below zero, of the hard sigmoid, or of the line */
} rp_activation;

typedef struct {
    rp_activation gate[RP_MAX_GATES];
    rp_activation cell; /* applied to the LSTM's new c */
    bool standard;      /* all are the cell's usual logistic and tanh */
} rp_activations;

typedef enum { RP_ASSIGN, RP_ADD, RP_SUBTRACT, RP_MULTIPLY } rp_operation;

/* c = alpha sums + beta c + offset. The offset is int32, of c's shape; NULL data is absent. */
typedef struct {
    double alpha, beta;
    rp_view offset;
} rp_blending;

/* One time step of some rows. Gate g of a row starts at g * gate_stride. NULL rows are absent. */
typedef struct {
    ptrdiff_t rows, gate_stride;
    const rp_activations *activations;
    float *peephole;
    rp_rows attention;
    rp_rows z;     /* gates before activation; backward: their gradients */
    rp_rows zh;    /* the recurrent product, where the cell keeps it apart; backward: gradients */
    rp_rows h;     /* the previous h */
    rp_rows c;     /* updated in place; backward: its gradient */
    rp_rows out;   /* the new h, or the operand of the cell's second product */
    rp_rows saved; /* what backward needs: written in training, read by backward */
    rp_rows dh;    /* backward: the gradient of the new h; the GRUs leave that of the old one */
    rp_rows dout;  /* backward: the gradient of the second product's operand */
    rp_rows dattention;
    bool is_turned; /* the rows are units, and attention is one row: see turned.h */
} rp_step;

/* The elementwise work between two products, for units first to last, in whole granules. */
typedef void (*rp_stage)(const rp_step *, ptrdiff_t first, ptrdiff_t last);

/* Consecutive steps of the same rows, for a fused loop. The matrices are f32. */
typedef struct {
    const rp_step *step; /* the first; the loop reads h, attention and c, and writes out and c */
    ptrdiff_t steps, onwards; /* each step's rows lie `onwards` rows after those of the last */
    rp_rows start, x;         /* z = start + x · input, or just `start` if `input` is NULL */
    const rp_matrix *input, *recurrent, *late;
    float *zh_bias;
    rp_prefetch *prefetches; /* for the turned loop's products */
} rp_run;

typedef void (*rp_loop)(const rp_run *);

/* Consecutive steps of one row, each of which reads half of the recurrent weights. */
typedef struct {
    const rp_step *step;        /* the first */
    ptrdiff_t steps, onwards;   /* each step's row lies `onwards` rows after that of the last */
    const rp_matrix *recurrent; /* of three or four gates, each of whole panels */
    rp_stage stage;
    float *zh_bias;      /* NULL unless the cell keeps zh apart */
    float *held;         /* room for a row of gates */
    rp_operand narrowed; /* room for two rows of h, where the precision narrows */
} rp_leap;

/* A cell as data. A step forms the recurrent product of all but the late gates and runs
 * forward[0]. Then, if there are late gates, it forms their product and runs forward[1]. */
typedef struct {
    const char *name;
    const rp_activations *usual; /* the user's choices replace the logistic and tanh in these */
    int gates;
    int late_gates;  /* the last gates, whose recurrent product reads the first stage's output */
    int saved_gates; /* gate-sized pieces in a row of `saved` */
    int peepholes;   /* vectors with a weight for each unit, which a layer may have */
    bool has_c;      /* carries the state c */
    bool attends;    /* takes one more number for each step and row */
    bool projects;   /* a layer may multiply the new h by one more matrix */
    bool keeps_zh;   /* the recurrent product goes to zh, and its last gate has a bias of its own */
    bool reads_h;    /* h reaches the new h directly too, not only through the products */
    rp_stage forward[2], backward[2];
    /* The loop for a size, or NULL. If there is one, there is one for fewer rows. May be NULL. */
    rp_loop (*loop_for)(ptrdiff_t rows, ptrdiff_t units);
    rp_stage trace;     /* turns `saved` into the values that a trace shows beside h; or NULL */
    const char *traced; /* their names, with spaces between */
} rp_cell;

typedef struct {
    const char *name;
    const char *flags; /* the CPU flags that it needs, as py-cpuinfo spells them */
    int granule;       /* columns and units are padded to a multiple of this */
    int tile_rows;
    const struct rp_graph_kernels *graph;   /* graph/steps.h */
    const struct rp_linear_kernels *linear; /* linear/calls.h */

    /* convert.h */
    void (*convert)(const rp_view *to, const rp_view *from);
    void (*accumulate)(const rp_view *to, const rp_view *from);
    void (*requantize)(const rp_view *values, const rp_format *format);
    void (*rescale)(const rp_view *sums, const float *scales, const float *bias);
    /* s8_layouts.h */
    float (*write_s8)(const rp_s8_matrix *to, const rp_view *from, const float *multipliers);
    /* quads.h */
    void (*find_largest)(float *largest, const rp_view *from);
    /* dots/ */
    float (*pack)(const rp_matrix *to, ptrdiff_t row, ptrdiff_t column, const rp_view *from,
                  const float *multipliers);
    void (*unpack)(const rp_view *to, const rp_matrix *from, ptrdiff_t column);
    void (*narrow)(const rp_operand *to, const rp_view *from, rp_precision precision,
                   const rp_format *fixed);
    void (*encode)(const rp_operand *to, const rp_view *bytes);
    /* gemm.h */
    void (*gemm)(const rp_gemm *);
    /* tiling.h */
    void (*gemm_again)(const rp_gemm *, rp_tiling *);
    /* leap.h */
    void (*leap_row)(const rp_leap *);
    /* turned.h; scratch that `has_weights` has served this layer already */
    void (*run_turned)(const rp_run *, const rp_cell *, float *scratch, bool has_weights);
    /* thin.h */
    rp_thin thin, dots;
    /* epilogue.h */
    void (*combine)(const rp_view *values, rp_operation operation, const rp_view *operand);
    void (*apply)(const rp_view *values, rp_function function);
    void (*blend)(const rp_view *c, const rp_view *sums, const rp_blending *blending);
    /* cells/ */
    const rp_cell *const *cells; /* ends with NULL */
} rp_kernels;

static inline ptrdiff_t rp_round_up(ptrdiff_t n, ptrdiff_t unit) {
    return (n + unit - 1) / unit * unit;
}

/* Floats for a row of so many unpadded gates, with room for a vector that spills. */
static inline ptrdiff_t rp_turned_stride(ptrdiff_t columns) {
    return ((columns / RP_PANEL + 2) | 1) * RP_PANEL;
}

static inline ptrdiff_t rp_size_of(rp_type type) {
    return type == RP_F32 || type == RP_S32 ? 4 : type == RP_U8 || type == RP_S8 ? 1 : 2;
}

/* Bytes that one column takes in one group. */
static inline ptrdiff_t rp_group_bytes(rp_precision precision) {
    return rp_dots[precision].group * rp_size_of(rp_dots[precision].type);
}

/* Where the group that holds (row, column) of a packed matrix is. */
static inline char *rp_group_at(const rp_matrix *m, size_t row, size_t column) {
    ptrdiff_t group = row >> __builtin_ctz(rp_dots[m->precision].group);
    return m->data + (ptrdiff_t)(column / RP_PANEL) * m->panel_stride + group * m->group_stride +
           column % RP_PANEL * rp_group_bytes(m->precision);
}

/* The part of `view` that starts at (row, column). */
static inline rp_view rp_block(const rp_view *view, ptrdiff_t row, ptrdiff_t column, ptrdiff_t rows,
                               ptrdiff_t columns) {
    rp_view block = *view;
    block.data += row * view->row_stride + column * view->column_stride;
    block.rows = rows;
    block.columns = columns;
    return block;
}

static inline rp_view rp_transposed(const rp_view *v) {
    return (rp_view){v->data, v->columns, v->rows, v->column_stride, v->row_stride, v->format};
}

static inline rp_view rp_view_of(rp_rows values, ptrdiff_t rows, ptrdiff_t columns) {
    return (rp_view){(char *)values.data, rows, columns, values.stride * 4, 4, {RP_F32, 1, 0}};
}

/* The rows that start at (row, column). Absent rows stay absent. */
static inline rp_rows rp_offset(rp_rows values, ptrdiff_t row, ptrdiff_t column) {
    if (values.data) values.data += row * values.stride + column;
    return values;
}
