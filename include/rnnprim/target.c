/* The only kernel source. setup.py compiles it once for each ISA, with RP_TARGET set to its name.
 */
#define TEXT(x) #x
#define QUOTE(x) TEXT(x)
#define JOIN(a, b) a##b
#define TABLE(name) JOIN(rp_target_, name)

/* clang-format off */
#include QUOTE(isa/RP_TARGET.h)
/* clang-format on */

#include "cells/gru.h"
#include "cells/lbr_gru.h"
#include "cells/lstm.h"
#include "cells/rnn.h"
#include "gemm/epilogue.h"
#include "gemm/gemm.h"
#include "dots/narrow.h"
#include "dots/pack.h"
#include "convert/s8_layouts.h"

const rp_kernels TABLE(RP_TARGET) = {
    .name = QUOTE(RP_TARGET),
    .flags = ISA_FLAGS,
    .granule = GRANULE,
    .tile_rows = TILE_ROWS,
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
    .combine = combine,
    .apply = apply,
    .blend = blend,
    .cells = {[RP_RNN] = &rnn_cell,
              [RP_LSTM] = &lstm_cell,
              [RP_GRU] = &gru_cell,
              [RP_LBR_GRU] = &lbr_gru_cell},
};
