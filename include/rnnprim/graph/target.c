/* The graph engine's kernels, compiled once for each ISA like the others. */
#include "../target.h"

#include "depthwise.h"
#include "lookup.h"
#include "map.h"
#include "reduce.h"

const rp_graph_kernels NAMED(rp_graph_) = {
    .map = map,
    .map_held = map_held,
    .reduce = reduce,
    .gather_windows = gather_windows,
    .spread_tiles = spread_tiles,
    .join_tiles = join_tiles,
    .depthwise = depthwise,
    .pool = pool,
    .look_up = look_up,
};
