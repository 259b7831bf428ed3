#include "mapping.h"

#include <errno.h>
#include <stdint.h>
#include <sys/mman.h>

static size_t whole_huge_pages(size_t bytes) { return (bytes + HUGE_PAGE - 1) & ~(HUGE_PAGE - 1); }

bool packager_map(packager_mapping *mapping, size_t bytes, int fd) {
    if (bytes > SIZE_MAX - 3 * HUGE_PAGE) {
        errno = ENOMEM;
        return false;
    }
    bool is_file = fd >= 0, is_large = bytes >= WORTH_A_HUGE_PAGE;
    if (bytes == 0) bytes = 1;
    if (is_large && !is_file) bytes = whole_huge_pages(bytes);

    /* The slack around the aligned part stays inaccessible, so a stray access faults. */
    size_t reserved_bytes = bytes + 2 * HUGE_PAGE;
    char *reservation = mmap(NULL, reserved_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (reservation == MAP_FAILED) return false;
    char *data = reservation + (HUGE_PAGE - (uintptr_t)reservation % HUGE_PAGE);
    if (mmap(data, bytes, is_file ? PROT_READ : PROT_READ | PROT_WRITE,
             MAP_FIXED | MAP_PRIVATE | (is_file ? 0 : MAP_ANONYMOUS), fd, 0) == MAP_FAILED) {
        int cause = errno;
        munmap(reservation, reserved_bytes);
        errno = cause;
        return false;
    }
    if (is_large) madvise(data, bytes, MADV_HUGEPAGE); /* a hint: failure costs only speed */
    *mapping = (packager_mapping){data, reservation, reserved_bytes, 0};
    return true;
}

bool packager_map_sparse(packager_mapping *mapping, size_t bytes) {
    if (!packager_map(mapping, bytes, -1)) return false;
    madvise(mapping->data, bytes, MADV_NOHUGEPAGE);
    return true;
}

void packager_make_dense(packager_mapping *mapping, size_t bytes) {
    if (bytes < WORTH_A_HUGE_PAGE || bytes <= mapping->dense_bytes) return;
    mapping->dense_bytes = whole_huge_pages(bytes);
    madvise(mapping->data, mapping->dense_bytes, MADV_HUGEPAGE);
}

void packager_unmap(packager_mapping *mapping) {
    if (mapping->reservation) munmap(mapping->reservation, mapping->reserved_bytes);
    *mapping = (packager_mapping){0};
}
