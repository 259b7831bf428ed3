/* A CUDA graph of those of a program's launches that have work at some sizes. */
#ifndef PACKAGER_CUDA_GRAPH_H
#define PACKAGER_CUDA_GRAPH_H

#include "device.h"

typedef struct {
    kernel_node kernel;
    CUdeviceptr *values; /* what kernel.kernelParams points at */
    size_t n_values;
} bound_launch;

typedef struct {
    const char *members; /* as in the program's `graphs` */
    size_t n_launches;
    CUgraph graph; /* kept, since its nodes name those of `replay` */
    CUgraphExec replay;
    CUgraphNode *nodes;
    unsigned *blocks;    /* that each node has in `replay`, or 0 if that is not known */
    CUdeviceptr *values; /* likewise, of all launches in a row */
} packager_graph;

/* For a zeroed `graph`. Destroy it after a failure too. */
int packager_graph_create(packager_graph *graph, const packager_device *device,
                          const packager_gpu_program *program, const char *members,
                          const bound_launch *launches);

/* Frees no more than the host's memory unless `has_context`. */
void packager_graph_destroy(packager_graph *graph, const packager_device *device, bool has_context);

/* Updates the nodes whose launch has changed, and queues the graph. */
int packager_graph_queue(packager_graph *graph, const packager_device *device,
                         const bound_launch *launches);

#endif
