/* What a handle keeps from one run to the next. Its caller holds the handle's lock. */
#ifndef PACKAGER_STATE_H
#define PACKAGER_STATE_H

#include "mapping.h"
#include "ranges.h"

/* A run changes nothing that counts: it appends beyond the lengths, and writes the other side of
 * all else. One store to `turn` then makes that count. So neither a failed run nor a fork in the
 * middle of one leaves half a state. */
typedef struct {
    packager_mapping memory;
    int64_t *shapes[2]; /* on each side */
    uint32_t turn;      /* 0 after a reset, and otherwise 1 + the side that counts */
    bool is_frozen;
} packager_carried;

/* For a zeroed `state`. Free it after a failure too. */
int packager_state_allocate(packager_carried *state, const packager_program *program);

void packager_state_free(packager_carried *state);

packager_held packager_state_held(const packager_carried *state);

/* For an address in PACKAGER_STATE or PACKAGER_NEXT_STATE. */
char *packager_state_address(const packager_carried *state, const packager_program *program,
                             const packager_address *address);

/* Before a run at these sizes. */
void packager_state_prepare(packager_carried *state, const packager_program *program,
                            const packager_sizes *sizes);

/* After one that has succeeded. `measured` is its whole list of sizes. */
void packager_state_advance(packager_carried *state, const packager_program *program,
                            const packager_sizes *sizes, const int64_t *measured);

#endif
