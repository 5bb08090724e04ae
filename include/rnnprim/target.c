/* The kernels of layers, products and reorders, and the table that exports them. */
#include "target.h"

#include "cells/gru.h"
#include "cells/lbr_gru.h"
#include "cells/lstm.h"
#include "cells/rnn.h"
#include "gemm/epilogue.h"
#include "gemm/leap.h"
#include "gemm/tiling.h"
#include "gemm/thin.h"
#include "gemm/turned.h"
#include "dots/pack.h"
#include "convert/s8_layouts.h"

extern const struct rp_graph_kernels NAMED(rp_graph_);
extern const struct rp_linear_kernels NAMED(rp_linear_);

static const rp_cell *const cells[] = {
    &rnn_cell, &lstm_cell, &gru_cell, &lbr_gru_cell, &augru_cell, &lbr_augru_cell, NULL,
};

const rp_kernels NAMED(rp_target_) = {
    .name = QUOTE(RP_TARGET),
    .flags = ISA_FLAGS,
    .granule = GRANULE,
    .tile_rows = TILE_ROWS,
    .graph = &NAMED(rp_graph_),
    .linear = &NAMED(rp_linear_),
    .convert = convert,
    .accumulate = accumulate,
    .requantize = requantize,
    .rescale = rescale,
    .write_s8 = write_s8,
    .find_largest = find_largest,
    .pack = pack,
    .unpack = unpack,
    .narrow = narrow,
    .encode = encode,
    .gemm = gemm,
    .gemm_again = gemm_again,
    .leap_row = leap_row,
    .run_turned = run_turned,
    .thin = thin,
    .dots = dots,
    .combine = combine,
    .apply = apply,
    .blend = blend,
    .cells = cells,
};
