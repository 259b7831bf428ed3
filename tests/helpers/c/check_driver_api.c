/* Compiles only if the runtime's declarations of the driver API agree with NVIDIA's headers. */
#define __CUDA_API_VERSION_INTERNAL /* declares each symbol under its own name */
#include <cuda.h>

#include "cuda/driver.h"

#define SAME(a, b) _Static_assert((a) == (b), #a);
#define SAME_CONSTANT(name, value) SAME((int)name, value)
DRIVER_CONSTANTS(SAME_CONSTANT)

#define SAME_FIELD(f)                                                       \
    SAME(offsetof(kernel_node, f), offsetof(CUDA_KERNEL_NODE_PARAMS_v1, f)) \
    SAME(sizeof((kernel_node){0}.f), sizeof((CUDA_KERNEL_NODE_PARAMS_v1){0}.f))
SAME(sizeof(kernel_node), sizeof(CUDA_KERNEL_NODE_PARAMS_v1))
SAME_FIELD(func)
SAME_FIELD(gridDimX) SAME_FIELD(gridDimY) SAME_FIELD(gridDimZ)
SAME_FIELD(blockDimX) SAME_FIELD(blockDimY) SAME_FIELD(blockDimZ)
SAME_FIELD(sharedMemBytes) SAME_FIELD(kernelParams) SAME_FIELD(extra)

#define SAME_PLACE(f) SAME(offsetof(edge_data, f), offsetof(CUgraphEdgeData, f))
SAME(sizeof(edge_data), sizeof(CUgraphEdgeData))
SAME_PLACE(from_port) SAME_PLACE(to_port) SAME_PLACE(type)

#define edge_data CUgraphEdgeData
#define kernel_node CUDA_KERNEL_NODE_PARAMS_v1
#define V1(name, ...) \
    _Static_assert(__builtin_types_compatible_p(__typeof__(name), CUresult(__VA_ARGS__)), #name);
#define V2(name, ...) V1(name##_v2, __VA_ARGS__)
#define SINCE_11(name, ...) V1(name, __VA_ARGS__) V2(name, __VA_ARGS__)
#define SAME_FUNCTION(name, version, ...) version(name, __VA_ARGS__)
DRIVER_FUNCTIONS(SAME_FUNCTION)
GRAPH_FUNCTIONS(SAME_FUNCTION)
EDGE_FUNCTIONS(SAME_FUNCTION)
