/* What the parts of the stand-in driver share. Numbers and signatures are the CUDA driver API's. */
#pragma once
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))

#define RESULTS(X)                                                                          \
    X(INVALID_VALUE, 1) X(OUT_OF_MEMORY, 2) X(NOT_INITIALIZED, 3) X(DEINITIALIZED, 4)       \
    X(STUB_LIBRARY, 34) X(DEVICE_UNAVAILABLE, 46) X(NO_DEVICE, 100) X(INVALID_DEVICE, 101)  \
    X(INVALID_IMAGE, 200) X(INVALID_CONTEXT, 201) X(NO_BINARY_FOR_GPU, 209)                 \
    X(INVALID_PTX, 218) X(JIT_COMPILER_NOT_FOUND, 221) X(UNSUPPORTED_PTX_VERSION, 222)      \
    X(FILE_NOT_FOUND, 301) X(INVALID_HANDLE, 400)                       X(NOT_FOUND, 500)   \
    X(NOT_READY, 600) X(ILLEGAL_ADDRESS, 700) X(LAUNCH_OUT_OF_RESOURCES, 701)               \
    X(LAUNCH_TIMEOUT, 702) X(CONTEXT_IS_DESTROYED, 709) X(ILLEGAL_INSTRUCTION, 715)         \
    X(MISALIGNED_ADDRESS, 716) X(LAUNCH_FAILED, 719) X(NOT_SUPPORTED, 801)                  \
    X(SYSTEM_DRIVER_MISMATCH, 803) X(UNKNOWN, 999)
#define AS_ENUMERATOR(name, number) name = number,
typedef enum { SUCCESS, RESULTS(AS_ENUMERATOR) } result;

enum { POISON = 0xff }; /* NaN in every float type, and -1 as an index */
enum { MAX_THREADS = 1024, MAX_PARAMETER_BYTES = 4096, STATIC_SHARED_BYTES = 48 << 10 };
typedef uint64_t address;

/* ---- calls.c: what happens around every call ---- */

typedef enum { NEEDS_NOTHING, NEEDS_INIT, NEEDS_CONTEXT } needs;
result enter(const char *name, int since_version, needs);
result leave(result);
result refuse(result, const char *format, ...) __attribute__((format(printf, 2, 3)));
long setting(const char *name, long otherwise);
void *zeroed(size_t size);

/* Defines an entry point, whose body follows. `since` is the first driver that has it. */
#define API(name, since, need, parameters, arguments)           \
    static result name##_body parameters;                       \
    EXPORT result name parameters {                             \
        result entry_ = enter(#name, since, need);              \
        return leave(entry_ ? entry_ : name##_body arguments);  \
    }                                                           \
    static result name##_body parameters
#define TRY(call) do { result status_ = (call); if (status_) return status_; } while (0)
#define REQUIRE(condition) \
    do { if (!(condition)) return refuse(INVALID_VALUE, "needs %s", #condition); } while (0)

/* ---- contexts.c ---- */

typedef enum { ALLOCATION, PINNED, MODULE, STREAM, EVENT, GRAPH, GRAPH_EXEC, KINDS } kind;
typedef struct context context;
typedef struct object {
    struct object *next;
    kind kind;
    context *context; /* none for a graph */
    void (*release)(struct object *);
} object;

typedef struct stream {
    object object;
    bool is_blocking;
    struct work *first, *last;
} stream;

struct context {
    int device, users;
    result fault; /* after which every call fails, as on a GPU */
    stream legacy;
    context *next;
};

extern object *objects;
#define EACH(type, name, of_kind)                                             \
    for (type *name = (type *)objects; name; name = (type *)name->object.next) \
        if (name->object.kind == of_kind)
context *current_context(void);
void *create(kind, size_t size, void (*release)(object *));
void destroy(void *handle);
result check_handle(const void *handle, kind);

/* ---- devices.c ---- */

extern pid_t initialized_in; /* the process that called cuInit */
int architecture(void);
int driver_version(void);
int shared_bytes_by_opt_in(void);
size_t total_memory(void);
result check_device(int device);

/* ---- memory.c ---- */

/* A device address names a slot in its upper bits, and is never a valid host address. */
enum { SLOT_SHIFT = 35, SLOTS = 1 << 16, FIRST_SLOT = 1 << 17 };
typedef struct {
    address start;
    size_t size;
    char *bytes;
    context *context;
    bool is_constant;
    struct history *history; /* of each word, once a kernel has written to any */
} region;
extern region regions[SLOTS];
result open_region(size_t size, address *start);
void close_region(address start);
char *device_bytes(address, size_t size);
char *pinned_bytes(address, size_t size);

static inline region *region_near(address at) {
    uint64_t slot = (at >> SLOT_SHIFT) - FIRST_SLOT;
    return slot < SLOTS ? &regions[slot] : NULL;
}
static inline bool fits(uint64_t offset, uint64_t size, uint64_t room) {
    return offset <= room && size <= room - offset;
}

/* ---- modules.c; ptx/module.py writes the first three ---- */

typedef struct {
    const char *name;
    void (*code)(const uint32_t *special_registers, const char *parameters, const address *variables);
    const struct { uint32_t offset, size; } *parameters;
    uint32_t parameter_count, parameter_bytes, shared_bytes, local_bytes, max_threads, block[3];
} kernel_image;
typedef struct {
    const char *name, *bytes;
    uint64_t size, is_constant;
} variable_image;
typedef struct {
    const kernel_image *kernels;
    const variable_image *variables;
    uint32_t kernel_count, variable_count, version, target;
} module_image;

typedef struct {
    const kernel_image *image;
    struct module *module;
    uint32_t max_dynamic_shared;
} function;
typedef struct module {
    object object;
    void *library;
    const module_image *image;
    function *functions;
    address *variables;
} module;

typedef struct { /* as CUDA_KERNEL_NODE_PARAMS begins */
    function *function;
    unsigned grid[3], block[3], dynamic_shared;
    void **parameters, **extra;
} launch;
result check_function(const function *);

/* ---- streams.c and graphs.c ---- */

typedef struct work {
    enum { LAUNCH, COPY, FILL, RECORD, WAIT } type;
    launch launch;
    bool is_programmatic; /* it may start before the launch that it follows has ended */
    address to, from; /* a copy with `data` takes its bytes from there */
    size_t size;
    uint32_t pattern, pattern_size;
    struct event *event;
    stream *awaited;
    uint64_t awaited_turn, turn;
    struct work *next, *node; /* `node`: the graph's node of which this is a copy */
    size_t data_size;
    char data[];
} work;

work *new_work(int type, size_t data_size);
result prepare_launch(const launch *, work **);
result resolve_stream(stream **);
result submit(stream *, work *);
result synchronize(stream *);
void finish_context(context *);
result perform_transfer(const work *);

/* ---- overlap.c ---- */

result run_node(const work *);

/* ---- translation.c ---- */

result translate(const char *ptx, char *library_path, char *log, size_t log_size);

/* ---- threads.c ---- */

result run_grid(const launch *, const char *parameters);
