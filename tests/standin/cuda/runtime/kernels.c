/* Kernel launches, PyTorch's own and those of cuBLAS. A kernel takes time and computes nothing. */
#include "runtime.h"

#define FLOPS_PER_S 600e12
#define THREADS_PER_S 50e9
#define CYCLES_PER_S 1.98e9

/* Kernels that are not elementwise, told by a part of their name. */
static const struct { const char *name; enum Kind kind; } SPECIAL[] = {
    {"spin_kernel", WAITING}, {"flash_fwd", MATMUL}, {"flash_bwd", MATMUL}, {"fmha_", MATMUL}};
static struct Known { const void *function; enum Kind kind; } known[16381];

static struct Known *place_of(const void *function) {
    size_t size = sizeof known / sizeof *known, place = (uintptr_t)function % size;
    while (known[place].function && known[place].function != function) place = (place + 1) % size;
    return &known[place];
}

void __cudaRegisterFunction(void **module, const void *function, char *device_function, const char *name) {
    for (size_t i = 0; i < sizeof SPECIAL / sizeof *SPECIAL; i++)
        if (strstr(name, SPECIAL[i].name)) *place_of(function) = (struct Known){function, SPECIAL[i].kind};
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream) {
    enum Kind kind = place_of(function)->function ? place_of(function)->kind : ELEMENTWISE;
    double threads = (double)grid.x * grid.y * grid.z * block.x * block.y * block.z;
    return launch_kernel(stream, kind, kind == WAITING ? *(int64_t *)arguments[0] / CYCLES_PER_S : threads / THREADS_PER_S);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function, void **arguments) {
    return cudaLaunchKernel(function, config->gridDim, config->blockDim, arguments, 0, config->stream);
}

int cuLaunchKernel(void *function, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y, unsigned block_z,
                   unsigned shared, cudaStream_t stream, void **arguments) {
    return cudaLaunchKernel(function, (dim3){x, y, z}, (dim3){block_x, block_y, block_z}, arguments, shared, stream);
}

/* The compiler turns `kernel<<<grid, block, shared, stream>>>(...)` into these four. */
static __thread cudaLaunchConfig_t pushed;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    return pushed = (cudaLaunchConfig_t){grid, block, shared, stream}, 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream) {
    return *grid = pushed.gridDim, *block = pushed.blockDim, *shared = pushed.dynamicSmemBytes, *stream = pushed.stream, cudaSuccess;
}

cudaError_t __cudaGetKernel(const void **kernel, const void *function) { return *kernel = function, cudaSuccess; }
cudaError_t __cudaLaunchKernel(const void *, dim3, dim3, void **, size_t, cudaStream_t) __attribute__((alias("cudaLaunchKernel")));

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *out, const void *function) {
    *out = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = 90, .binaryVersion = 90, .numRegs = 32};
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *function, int threads, size_t shared, unsigned flags) {
    return *blocks = 2, cudaSuccess;
}

/* cuBLAS. A handle holds its stream. Each function names its arguments only as far as it reads them. */
typedef struct { double rows, columns, batch; } Layout;
enum { LAYOUT_BATCH_COUNT = 5 };

static int multiply(cudaStream_t stream, double products) { return launch_kernel(stream, MATMUL, 2 * products / FLOPS_PER_S); }

int cublasSetStream_v2(cudaStream_t *handle, cudaStream_t stream) { return *handle = stream, 0; }
int small_blas_kernel(cudaStream_t *handle) { return launch_kernel(*handle, ELEMENTWISE, 0); }
int gemm(cudaStream_t *handle, int op_a, int op_b, int m, int n, int k) { return multiply(*handle, (double)m * n * k); }

int gemm_batched(cudaStream_t *handle, int op_a, int op_b, int m, int n, int k, void *alpha, void *a, int lda, long stride_a,
                 void *b, int ldb, long stride_b, void *beta, void *c, int ldc, long stride_c, int batch) {
    return multiply(*handle, (double)m * n * k * batch);
}

int cublasGemmStridedBatchedEx(cudaStream_t *handle, int op_a, int op_b, int m, int n, int k, void *alpha, void *a, int a_type,
                               int lda, long stride_a, void *b, int b_type, int ldb, long stride_b, void *beta, void *c,
                               int c_type, int ldc, long stride_c, int batch) {
    return multiply(*handle, (double)m * n * k * batch);
}

int cublasLtMatrixLayoutCreate(Layout **out, int type, uint64_t rows, uint64_t columns) {
    return *out = memcpy(malloc(sizeof(Layout)), &(Layout){rows, columns, 1}, sizeof(Layout)), 0;
}

int cublasLtMatrixLayoutSetAttribute(Layout *layout, int attribute, const int *value) {
    if (attribute == LAYOUT_BATCH_COUNT) layout->batch = *value;
    return 0;
}

int free_handle(void *handle) { return free(handle), 0; }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
    return *found = 1, 0;
}

int cublasLtMatmul(void *handle, void *operation, void *alpha, void *a, Layout *a_layout, void *b, Layout *b_layout, void *beta,
                   void *c, Layout *c_layout, void *d, Layout *d_layout, void *algorithm, void *workspace, size_t bytes,
                   cudaStream_t stream) {
    return multiply(stream, a_layout->rows * a_layout->columns * d_layout->columns * d_layout->batch);
}
