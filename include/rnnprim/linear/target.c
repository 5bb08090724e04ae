/* The kernels of the linear recurrences, compiled once for each ISA like the others. */
#include "../target.h"

#include "attention_backward.h"
#include "scan_backward.h"

#define PASS(name) .name = {name##_tasks, name##_scratch, name##_work, name}

const rp_linear_kernels NAMED(rp_linear_) = {
    PASS(scan),
    PASS(scan_backward),
    PASS(attention),
    PASS(attention_backward),
};
