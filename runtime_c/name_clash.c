#include "name_clash.h"

#include <inttypes.h>
#include <stdatomic.h>

#include "runtime.h"

/* Kept when a plugin is unloaded: the next one would get this library in place of its own. */
static _Atomic uint64_t first_header, other_header;

void packager_note_header(uint64_t id) {
    uint64_t first = 0;
    if (!atomic_compare_exchange_strong(&first_header, &first, id) && first != id)
        atomic_store(&other_header, id);
}

int packager_check_headers(const char *name) {
    uint64_t other = atomic_load(&other_header);
    if (other == 0) return 0;
    return packager_fail("two models in this program are called %s, and both would run the same "
                         "library: %s_BUNDLE_ID starts with %016" PRIx64 " in one header and with "
                         "%016" PRIx64 " in another\n  build each model with its own --name; if "
                         "they are one model, compile the whole program with one %s.h",
                         name, name, atomic_load(&first_header), other, name);
}
