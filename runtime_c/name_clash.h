/* Notices two models of one NAME in a program.
 *
 * A linker or loader binds both models' callers to the first library, and says nothing. So each
 * file that includes NAME.h reports its header to the library that it was bound to, as it is
 * loaded. Headers are compared only with each other: the library may be a retrained model's. */
#ifndef PACKAGER_NAME_CLASH_H
#define PACKAGER_NAME_CLASH_H

#include <stdint.h>

/* `id` is the first 16 digits of the header's bundle id. */
void packager_note_header(uint64_t id);

/* Fails if two different headers have been noted. */
int packager_check_headers(const char *name);

#endif
