/* The graph engine's kernels, compiled once for each ISA like the others. */
#include "../target.h"

#include "depthwise.h"
#include "lookup.h"
#include "map.h"
#include "reduce.h"

const rp_graph_kernels NAMED(rp_graph_) = {
    .map = map, .reduce = reduce, .depthwise = depthwise, .look_up = look_up};
