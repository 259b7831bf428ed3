/* What a handle keeps from one run to the next, but for the tensors' memory, which is the
 * host's or the GPU's. Its caller holds the handle's lock. */
#ifndef PACKAGER_STATE_H
#define PACKAGER_STATE_H

#include "ranges.h"

/* A run changes nothing that counts: it appends beyond the lengths, and writes the other side of
 * all else. One store to `turn` then makes that count. So neither a failed run nor a fork in the
 * middle of one leaves half a state. */
typedef struct {
    int64_t *shapes[2]; /* on each side */
    uint32_t turn;      /* 0 after a reset, and otherwise 1 + the side that counts */
    bool is_frozen;
} packager_carried;

/* For a zeroed `state`. Free it after a failure too. */
int packager_state_allocate(packager_carried *state, const packager_program *program);

void packager_state_free(packager_carried *state);

packager_held packager_state_held(const packager_carried *state);

/* In the state's memory, of an address in PACKAGER_STATE or PACKAGER_NEXT_STATE. */
size_t packager_state_offset(const packager_carried *state, const packager_program *program,
                             const packager_address *address);

/* How many bytes from this one's offset on must be made zero before a run at these sizes. */
size_t packager_state_blank_bytes(const packager_carried *state, const packager_state *own,
                                  const packager_sizes *sizes);

/* After one that has succeeded. `measured` is its whole list of sizes. */
void packager_state_advance(packager_carried *state, const packager_program *program,
                            const packager_sizes *sizes, const int64_t *measured);

/* Each kind of handle defines these two. The first checks and locks it, or else gives NULL.
 * `*program` is then the one that runs. The second passes the status on. */
packager_carried *packager_take_handle(const packager_program **program, packager_model *model);
int packager_release_handle(packager_model *model, int status);

#endif
