/* Memory that is placed so that the kernel can back it with huge pages. */
#ifndef PACKAGER_MAPPING_H
#define PACKAGER_MAPPING_H

#include <stdbool.h>
#include <stddef.h>

#define HUGE_PAGE ((size_t)2 << 20)
/* From here on, memory outgrows the L1 TLB and is worth rounding up to a huge page. */
#define WORTH_A_HUGE_PAGE (HUGE_PAGE / 4)

typedef struct {
    char *data;
    void *reservation; /* NULL if there is nothing to unmap */
    size_t reserved_bytes;
    size_t dense_bytes; /* of a sparse one: the front that asks for huge pages */
} packager_mapping;

/* Maps the start of the file `fd` read-only, or zeroed writable memory if `fd` is -1.
 * Sets errno on failure. */
bool packager_map(packager_mapping *mapping, size_t bytes, int fd);

/* Zeroed memory of which a run may touch a little in many places, so it gets small pages. */
bool packager_map_sparse(packager_mapping *mapping, size_t bytes);

/* Says that the first `bytes` of such memory are now used throughout. */
void packager_make_dense(packager_mapping *mapping, size_t bytes);

void packager_unmap(packager_mapping *mapping);

#endif
