/* What the parts of the stand-in runtime share. They run in the job, in place of CUDA, cuBLAS and NCCL. */
#pragma once
#include "../node.h"

#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#pragma GCC visibility push(hidden)

typedef struct { Op *ops; size_t count; } Graph;

/* What a `cudaStream_t` points to. */
struct CUstream_st {
    int context, priority;
    Stream *shared; /* taken at the first launch, as PyTorch makes many streams that it never uses */
    char (*staging)[REAL_BYTES]; /* for each place in the queue, the data of a copy from pageable memory */
    Graph *capture;
    pthread_mutex_t lock;
};

Node *node(void);
/* Returns the node's number for a device of this process, or -1. */
int physical_gpu(int device);
/* Returns the index of the current device's context, which it makes on first use. */
int context(void);
bool has_context(int device);
/* Returns the stream itself, or the current device's default stream for a null handle. */
cudaStream_t resolve(cudaStream_t stream);
/* Queues ops as one, after waiting for room. `staged`, if given, is what the first op copies. */
void launch(cudaStream_t stream, Op *ops, int count, const void *staged);
int launch_kernel(cudaStream_t stream, enum Kind kind, double size_s);
void *reserve(size_t bytes, int sharing);
/* Returns the first number of a table's next row, and ends the job if the table is full. */
int next_row(atomic_int *count, int most, const char *what);

#pragma GCC visibility pop
