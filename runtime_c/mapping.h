/* Memory that is placed so that the kernel can back it with huge pages. */
#ifndef PACKAGER_MAPPING_H
#define PACKAGER_MAPPING_H

#include <stdbool.h>
#include <stddef.h>

#define HUGE_PAGE ((size_t)2 << 20)

typedef struct {
    char *data;
    void *reservation; /* NULL if there is nothing to unmap */
    size_t reserved_bytes;
} packager_mapping;

/* Maps the start of the file `fd` read-only, or zeroed writable memory if `fd` is -1.
 * Sets errno on failure. */
bool packager_map(packager_mapping *mapping, size_t bytes, int fd);

/* Zeroed memory of which a run may touch a little in many places, so it gets small pages. */
bool packager_map_sparse(packager_mapping *mapping, size_t bytes);

void packager_unmap(packager_mapping *mapping);

#endif
