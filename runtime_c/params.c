#include "params.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <unistd.h>

#include "checksum.h"

#define PARAMS_MAGIC "PKGRPARM"
#define PARAMS_VERSION 1
#define COPY_AGAIN "\n  copy the whole bundle again, or build it again"

/* Little-endian, as every target is. docs/formats.md describes it. */
typedef struct {
    char magic[8];
    uint32_t version;
    uint32_t payload_offset;
    uint64_t payload_bytes;
    uint32_t payload_crc32;
    uint32_t unused;
    char bundle_id[32];
} params_header;

/* The whole of params.bin, in a library built with --embed-params. Otherwise its address is NULL. */
extern const char packager_embedded_params[] __attribute__((weak, visibility("hidden")));

static char library_path[PATH_MAX]; /* the program's if it was linked statically; empty if unknown */
static bool is_in_program;

static bool holds(const struct dl_phdr_info *file, const void *address) {
    for (size_t i = 0; i < file->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &file->dlpi_phdr[i];
        uintptr_t offset = (uintptr_t)address - file->dlpi_addr - segment->p_vaddr;
        if (segment->p_type == PT_LOAD && offset < segment->p_memsz) return true;
    }
    return false;
}

static int note_own_path(struct dl_phdr_info *file, size_t size, void *path) {
    (void)size;
    if (!holds(file, library_path)) return 0;
    is_in_program = (uintptr_t)file->dlpi_phdr == getauxval(AT_PHDR);
    *(const char **)path = is_in_program ? (const char *)getauxval(AT_EXECFN) : file->dlpi_name;
    return 1;
}

/* At load, because the path may be relative and the process may change folder later. The priority
 * puts it before a C++ program's global objects, one of which may open the model. */
__attribute__((constructor(101))) static void find_library(void) {
    const char *path = NULL;
    char folder[PATH_MAX] = "";
    dl_iterate_phdr(note_own_path, &path);
    if (!path || (path[0] != '/' && !getcwd(folder, sizeof folder))) return;
    int length =
        snprintf(library_path, sizeof library_path, "%s%s%s", folder, *folder ? "/" : "", path);
    if (length >= (int)sizeof library_path) library_path[0] = '\0';
}

/* Models that are installed in one folder each have a NAME.params.bin. */
static bool params_beside(const char *library, const char *name, char path[PATH_MAX]) {
    const char *slash = strrchr(library, '/');
    if (!slash) return false;
    int folder = (int)(slash - library);
    if (snprintf(path, PATH_MAX, "%.*s/%s.params.bin", folder, library, name) < PATH_MAX &&
        access(path, F_OK) == 0)
        return true;
    return snprintf(path, PATH_MAX, "%.*s/params.bin", folder, library) < PATH_MAX;
}

/* A library reached through a symbolic link may have its params beside either end. */
static bool find_params(const char *name, char path[PATH_MAX]) {
    if (!params_beside(library_path, name, path)) return false;
    char resolved[PATH_MAX];
    if (access(path, F_OK) == 0 || !realpath(library_path, resolved)) return true;
    return params_beside(resolved, name, path);
}

/* From here on, `shown` is the path as messages spell it. */
static int check_params(const packager_program *program, const char *shown, int fd) {
    struct stat status;
    if (fstat(fd, &status) != 0 || !S_ISREG(status.st_mode))
        return packager_fail("%s is not a file\n  give the path of the bundle's params.bin", shown);

    params_header header;
    ssize_t got = pread(fd, &header, sizeof header, 0);
    if (got < 0) return packager_fail("cannot read %s: %m" COPY_AGAIN, shown);
    size_t magic_bytes = (size_t)got < sizeof header.magic ? (size_t)got : sizeof header.magic;
    if (memcmp(header.magic, PARAMS_MAGIC, magic_bytes) != 0)
        return packager_fail("%s is not a params file, or is damaged" COPY_AGAIN, shown);

    uint64_t size = (uint64_t)status.st_size;
    uint64_t expected = (uint64_t)program->params_bytes + PACKAGER_PAYLOAD_OFFSET;
    if ((size_t)got == sizeof header) {
        if (header.version != PARAMS_VERSION)
            return packager_fail("%s has format version %" PRIu32 ", and this library reads "
                                 "version %d" COPY_AGAIN, shown, header.version, PARAMS_VERSION);
        if (memcmp(header.bundle_id, program->bundle_id, sizeof header.bundle_id) != 0)
            return packager_fail("the bundle is mixed: %s is from another build than the library"
                                 COPY_AGAIN "; if the program has two models of one name, build "
                                 "each with its own --name", shown);
        if (header.payload_offset != PACKAGER_PAYLOAD_OFFSET ||
            header.payload_bytes != program->params_bytes || header.unused != 0)
            return packager_fail("%s has a damaged header" COPY_AGAIN, shown);
    }
    if (size != expected || (size_t)got != sizeof header)
        return packager_fail("%s is %s: it has %" PRIu64 " bytes, expected %" PRIu64 COPY_AGAIN,
                             shown, size < expected ? "truncated" : "damaged", size, expected);
    return 0;
}

static int map_file(const packager_program *program, const char *path, const char *shown,
                    packager_mapping *mapping) {
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a FIFO must not hang us */
    if (fd < 0)
        return packager_fail("cannot open %s: %m\n  %s", shown,
                             is_in_program ? "give the path of the bundle's params.bin, or build "
                                             "with --embed-params"
                                           : "keep the bundle's params.bin beside its library, "
                                             "and readable");
    int status = check_params(program, shown, fd);
    if (status == 0 && !packager_map(mapping, program->params_bytes + PACKAGER_PAYLOAD_OFFSET, fd))
        status = packager_fail("cannot map %s: %m\n  raise the process's memory limit, or move "
                               "the bundle to a local disk", shown);
    close(fd);
    return status;
}

/* Through the mapping that the kernels use, so this takes the page faults off the first run. */
static int check_payload(const packager_program *program, const char *shown, const char *params,
                         packager_executor executor) {
    params_header header;
    memcpy(&header, params, sizeof header);
    for (size_t at = sizeof header; at < PACKAGER_PAYLOAD_OFFSET; at++)
        if (params[at] != 0)
            return packager_fail("%s is damaged: byte %zu of its header is not zero" COPY_AGAIN,
                                 shown, at);
    uint32_t found =
        packager_crc32(params + PACKAGER_PAYLOAD_OFFSET, program->params_bytes, executor);
    if (found == header.payload_crc32) return 0;
    return packager_fail("%s is damaged: its weights have the checksum %08" PRIx32 ", expected "
                         "%08" PRIx32 COPY_AGAIN, shown, found, header.payload_crc32);
}

int packager_map_params(const packager_program *program, const char *path, uint64_t flags,
                        packager_executor executor, packager_mapping *mapping) {
    char found[PATH_MAX];
    packager_escaped shown;
    if (!path && packager_embedded_params) {
        *mapping = (packager_mapping){.data = (char *)packager_embedded_params};
        shown = packager_escape(is_in_program ? "this program" : "the library");
    } else {
        if (!path && !find_params(program->name, found))
            return packager_fail("cannot tell which folder the library was loaded from\n"
                                 "  give the path of the bundle's params.bin");
        if (!path) path = found;
        shown = packager_escape(path);
        if (map_file(program, path, shown.text, mapping)) return 1;
    }
    if (flags & PACKAGER_SKIP_PARAMS_CHECK) return 0;
    if (check_payload(program, shown.text, mapping->data, executor) == 0) return 0;
    packager_unmap(mapping);
    return 1;
}

int packager_check_not_overwritten(const packager_program *program,
                                   const packager_mapping *mapping) {
    const params_header *header = (const params_header *)mapping->data;
    if (memcmp(header->bundle_id, program->bundle_id, sizeof header->bundle_id) == 0) return 0;
    return packager_fail("params.bin was overwritten while the model was open\n  open the model "
                         "again; next time, copy each file to a new name and rename it");
}
