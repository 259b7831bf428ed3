#include "metadata.h"

#include <string.h>

const char *packager_find_metadata(const packager_metadata_entry *entries, const char *key) {
    if (!key) return NULL;
    size_t bytes = strlen(key);
    for (const packager_metadata_entry *each = entries; each->key; each++)
        if (each->key_bytes == bytes && memcmp(each->key, key, bytes) == 0) return each->value;
    return NULL;
}
