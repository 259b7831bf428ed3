/* Programmatic dependent launch. Kernels run one after another here, so this refuses whatever would
   go wrong if one started while those before it in a chain of programmatic edges still ran. */
#include "threads.h"

static uint64_t chain_started;
static bool may_overlap, has_any_waited, has_waited[MAX_THREADS];

result run_node(const work *node) {
    may_overlap = node->is_programmatic;
    has_any_waited = false;
    if (!may_overlap) chain_started = block.now + 1;
    TRY(run_grid(&node->launch, node->data));
    if (!may_overlap || has_any_waited) return SUCCESS;
    return refuse(LAUNCH_FAILED, "kernel %s has no griddepcontrol.wait, so it may end before the kernel that it follows",
                  node->launch.function->image->name);
}

void forget_waits(void) { memset(has_waited, 0, sizeof has_waited); }

EXPORT void ptx_wait_for_grids(void) { has_waited[running->index] = has_any_waited = true; }

void check_overlap(uint64_t written, int mode, int line) {
    if (!may_overlap) return;
    bool is_fresh = written >= chain_started && written < block.launched;
    if (is_fresh && mode == CACHED_READ)
        fault(LAUNCH_FAILED, line, "ld.global.nc of what an overlapping launch wrote, which griddepcontrol.wait does not order");
    if (!has_waited[running->index] && (is_fresh || mode == WRITE || mode == ATOMIC))
        fault(LAUNCH_FAILED, line, "race: access to global memory before griddepcontrol.wait");
}
