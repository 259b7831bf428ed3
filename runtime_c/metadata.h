/* Looks up a model's metadata_props. */
#ifndef PACKAGER_METADATA_H
#define PACKAGER_METADATA_H

#include "types.h"

/* `entries` end with a NULL key. NULL if none has this key. */
const char *packager_find_metadata(const packager_metadata_entry *entries, const char *key);

#endif
