/* NVIDIA's driver API, as far as it is used, declared here so that a build needs no toolkit. */
#ifndef PACKAGER_CUDA_DRIVER_H
#define PACKAGER_CUDA_DRIVER_H

#include <stdbool.h>

#include "../runtime.h"

/* With cuda.h included first, as a test does, these are NVIDIA's own types. */
#ifndef CUDA_VERSION
typedef int CUresult, CUdevice, CUdevice_attribute, CUfunction_attribute, CUjit_option,
    CUpointer_attribute;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUmod_st *CUmodule;
typedef struct CUfunc_st *CUfunction;
typedef struct CUstream_st *CUstream;
typedef struct CUevent_st *CUevent;
typedef struct CUgraph_st *CUgraph;
typedef struct CUgraphNode_st *CUgraphNode;
typedef struct CUgraphExec_st *CUgraphExec;
#endif

typedef struct {
    CUfunction func;
    unsigned gridDimX, gridDimY, gridDimZ;
    unsigned blockDimX, blockDimY, blockDimZ;
    unsigned sharedMemBytes;
    void **kernelParams;
    void **extra;
} kernel_node; /* CUDA_KERNEL_NODE_PARAMS_v1 */

typedef struct {
    unsigned char from_port, to_port, type, reserved[5];
} edge_data; /* CUgraphEdgeData */

/* NVIDIA's names, with OUR_ before them. */
#define DRIVER_CONSTANTS(X)                               \
    X(CUDA_ERROR_INVALID_VALUE, 1)                        \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2)                        \
    X(CUDA_ERROR_NOT_INITIALIZED, 3)                      \
    X(CUDA_ERROR_STUB_LIBRARY, 34)                        \
    X(CUDA_ERROR_NO_DEVICE, 100)                          \
    X(CUDA_ERROR_INVALID_PTX, 218)                        \
    X(CUDA_ERROR_JIT_COMPILER_NOT_FOUND, 221)             \
    X(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, 222)            \
    X(CUDA_ERROR_JIT_COMPILATION_DISABLED, 223)           \
    X(CUDA_ERROR_INVALID_HANDLE, 400)                     \
    X(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, 803)             \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)   \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)   \
    X(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8) \
    X(CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC, 1)           \
    X(CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 1)          \
    X(CU_JIT_ERROR_LOG_BUFFER, 5)                         \
    X(CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, 6)              \
    X(CU_POINTER_ATTRIBUTE_CONTEXT, 1)                    \
    X(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                \
    X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)             \
    X(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, 11)          \
    X(CU_POINTER_ATTRIBUTE_RANGE_SIZE, 12)                \
    X(CU_MEMORYTYPE_DEVICE, 2)

#define AS_ENUMERATOR(name, value) OUR_##name = value,
enum { DRIVER_CONSTANTS(AS_ENUMERATOR) };

/* Each with the version of its symbol, then its parameters. SINCE_11 is V2 from CUDA 11. */
#define DRIVER_FUNCTIONS(X)                                                                     \
    X(cuInit, V1, unsigned)                                                                     \
    X(cuDriverGetVersion, V1, int *)                                                            \
    X(cuGetErrorName, V1, CUresult, const char **)                                              \
    X(cuGetErrorString, V1, CUresult, const char **)                                            \
    X(cuDeviceGetCount, V1, int *)                                                              \
    X(cuDeviceGet, V1, CUdevice *, int)                                                         \
    X(cuDeviceGetName, V1, char *, int, CUdevice)                                               \
    X(cuDeviceGetAttribute, V1, int *, CUdevice_attribute, CUdevice)                            \
    X(cuDevicePrimaryCtxRetain, V1, CUcontext *, CUdevice)                                      \
    X(cuDevicePrimaryCtxRelease, SINCE_11, CUdevice)                                            \
    X(cuCtxPushCurrent, V2, CUcontext)                                                          \
    X(cuCtxPopCurrent, V2, CUcontext *)                                                         \
    X(cuCtxSynchronize, V1, void)                                                               \
    X(cuModuleLoadDataEx, V1, CUmodule *, const void *, unsigned, CUjit_option *, void **)      \
    X(cuModuleGetFunction, V1, CUfunction *, CUmodule, const char *)                            \
    X(cuModuleUnload, V1, CUmodule)                                                             \
    X(cuFuncSetAttribute, V1, CUfunction, CUfunction_attribute, int)                            \
    X(cuMemAlloc, V2, CUdeviceptr *, size_t)                                                    \
    X(cuMemFree, V2, CUdeviceptr)                                                               \
    X(cuMemcpyHtoDAsync, V2, CUdeviceptr, const void *, size_t, CUstream)                       \
    X(cuMemcpyDtoHAsync, V2, void *, CUdeviceptr, size_t, CUstream)                             \
    X(cuMemcpyAsync, V1, CUdeviceptr, CUdeviceptr, size_t, CUstream)                            \
    X(cuMemsetD32Async, V1, CUdeviceptr, unsigned, size_t, CUstream)                            \
    X(cuPointerGetAttributes, V1, unsigned, CUpointer_attribute *, void **, CUdeviceptr)        \
    X(cuStreamCreate, V1, CUstream *, unsigned)                                                 \
    X(cuStreamDestroy, V2, CUstream)                                                            \
    X(cuStreamSynchronize, V1, CUstream)                                                        \
    X(cuEventCreate, V1, CUevent *, unsigned)                                                   \
    X(cuEventRecord, V1, CUevent, CUstream)                                                     \
    X(cuEventElapsedTime, V1, float *, CUevent, CUevent)                                        \
    X(cuEventDestroy, V2, CUevent)                                                              \
    X(cuLaunchKernel, V1, CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned,         \
      unsigned, unsigned, CUstream, void **, void **)

/* From CUDA 10.1. Later drivers keep these symbols, beside ones that take a longer node. */
#define GRAPH_FUNCTIONS(X)                                                                      \
    X(cuGraphCreate, V1, CUgraph *, unsigned)                                                   \
    X(cuGraphAddKernelNode, V1, CUgraphNode *, CUgraph, const CUgraphNode *, size_t,            \
      const kernel_node *)                                                                      \
    X(cuGraphInstantiate, SINCE_11, CUgraphExec *, CUgraph, CUgraphNode *, char *, size_t)      \
    X(cuGraphExecKernelNodeSetParams, V1, CUgraphExec, CUgraphNode, const kernel_node *)        \
    X(cuGraphLaunch, V1, CUgraphExec, CUstream)                                                 \
    X(cuGraphExecDestroy, V1, CUgraphExec)                                                      \
    X(cuGraphDestroy, V1, CUgraph)

/* From CUDA 12.3. */
#define EDGE_FUNCTIONS(X)                                                                       \
    X(cuGraphAddDependencies, V2, CUgraph, const CUgraphNode *, const CUgraphNode *,            \
      const edge_data *, size_t)

#define AS_MEMBER(name, version, ...) CUresult (*name)(__VA_ARGS__);

typedef struct {
    void *library;
    int version; /* 12040 for CUDA 12.4 */
    int n_devices;
    bool has_graphs, has_edge_data;
    DRIVER_FUNCTIONS(AS_MEMBER)
    GRAPH_FUNCTIONS(AS_MEMBER)
    EDGE_FUNCTIONS(AS_MEMBER)
} packager_driver;

/* Loads and starts the driver, which must be of version `oldest` or later and have a GPU. */
int packager_driver_open(packager_driver *driver, int oldest);

/* Also after a failed open. */
void packager_driver_close(packager_driver *driver);

/* 0, or the status of a failed call, with a message that names `function` and the cause. */
int packager_driver_check(const packager_driver *driver, const char *function, CUresult result);

#define CALL(driver, function, ...) \
    packager_driver_check(driver, #function, (driver)->function(__VA_ARGS__))

#endif
