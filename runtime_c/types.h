/* Shared by the headers of all models. The structs never change size. */
#ifndef PACKAGER_TYPES_1
#define PACKAGER_TYPES_1

#include <stddef.h>
#include <stdint.h>

/* Element types, by ONNX's numbers. */
#define PACKAGER_FLOAT32 1
#define PACKAGER_UINT8 2
#define PACKAGER_INT8 3
#define PACKAGER_UINT16 4
#define PACKAGER_INT16 5
#define PACKAGER_INT32 6
#define PACKAGER_INT64 7
#define PACKAGER_BOOL 9 /* one byte, 0 or 1 */
#define PACKAGER_FLOAT16 10
#define PACKAGER_FLOAT64 11
#define PACKAGER_UINT32 12
#define PACKAGER_UINT64 13
#define PACKAGER_BFLOAT16 16

/* A dense, row-major buffer that the caller owns. */
typedef struct {
    void *data; /* aligned to its element size; may be NULL if there are no elements */
    int32_t dtype;
    int32_t ndim;
    const int64_t *shape; /* may be NULL if ndim is 0 */
    int32_t device;       /* 0: host memory, 1: the model's GPU */
} packager_tensor;

/* What a model takes or gives. */
typedef struct {
    const char *name; /* UTF-8 */
    int32_t dtype;
    int32_t ndim;
    const int64_t *shape;
    size_t bytes;
} packager_tensor_info;

/* All zero means the defaults. A non-zero field that the library does not know is refused. */
typedef struct {
    int32_t threads; /* 0: the cores this process may use */
    int32_t device;  /* which GPU */
    void *stream;    /* a CUstream or cudaStream_t; NULL: one of the model's own */
    uint64_t flags;
    uint64_t reserved[8];
} packager_options;

#endif

/* For packager_options.flags. Outside the guard, which an older model's header may have set. */
#define PACKAGER_CHECK_PARAMS 1      /* the default: open checks the checksum of the weights */
#define PACKAGER_SKIP_PARAMS_CHECK 2 /* open checks only their header and size */

/* Narrow element types, outside the guard too. Each element has a byte of its own, unlike in an
 * ONNX file. One of 4 or 2 bits is in the low bits: the others are ignored in an input. */
#define PACKAGER_FLOAT8_E4M3FN 17
#define PACKAGER_FLOAT8_E4M3FNUZ 18
#define PACKAGER_FLOAT8_E5M2 19
#define PACKAGER_FLOAT8_E5M2FNUZ 20
#define PACKAGER_UINT4 21
#define PACKAGER_INT4 22
#define PACKAGER_FLOAT4_E2M1FN 23
#define PACKAGER_FLOAT8_E8M0FNU 24
#define PACKAGER_UINT2 25
#define PACKAGER_INT2 26

#ifndef PACKAGER_METADATA_1
#define PACKAGER_METADATA_1

/* One of a model's metadata_props, in UTF-8. Each text ends with a NUL, which its size leaves out.
 * It may hold others. */
typedef struct {
    const char *key;
    size_t key_bytes;
    const char *value;
    size_t value_bytes;
} packager_metadata_entry;

#endif

#ifndef PACKAGER_DIMENSION_1
#define PACKAGER_DIMENSION_1

/* A size that may differ from run to run. */
typedef struct {
    const char *name; /* UTF-8 */
    int64_t low, high, typical;
    const char *allowed; /* in words, since a model may refuse some sizes between low and high */
    size_t input;        /* a run reads it from this input (past the last: from its state), */
    int32_t axis;        /* at this axis */
} packager_dimension;

#endif
