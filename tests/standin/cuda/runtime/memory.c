/* Device memory, pinned memory and copies. Device memory is address space that is never touched in bulk. */
#include "runtime.h"

#include <sys/mman.h>

#define PCIE_BYTES_PER_S 50e9
#define DRAM_BYTES_PER_S 1.5e12

typedef struct Block { char *start; size_t bytes; int context /* -1 if pinned */; struct Block *next; } Block;

static Block *blocks;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void *reserve(size_t bytes, int sharing) {
    void *start = mmap(NULL, bytes ?: 1, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) perror("the stand-in runtime cannot reserve address space"), abort();
    return start;
}

static void *remember(void *start, size_t bytes, int context) {
    pthread_mutex_lock(&lock);
    blocks = memcpy(malloc(sizeof(Block)), &(Block){start, bytes, context, blocks}, sizeof(Block));
    pthread_mutex_unlock(&lock);
    return start;
}

/* Returns the block that holds the address, with a null start if there is none. */
static Block find(const void *address, bool forget) {
    Block found = {0};
    pthread_mutex_lock(&lock);
    for (Block **link = &blocks; *link; link = &(*link)->next) {
        if ((size_t)((char *)address - (*link)->start) >= (*link)->bytes) continue;
        found = **link;
        if (forget) free(*link), *link = found.next;
        break;
    }
    pthread_mutex_unlock(&lock);
    return found;
}

cudaError_t cudaMemGetInfo(size_t *unused, size_t *total) {
    size_t used = 0;
    int gpu = node()->contexts[context()].gpu;
    for (Context *each = node()->contexts; each < node()->contexts + node()->context_count; each++)
        if (each->alive && each->gpu == gpu) used += each->memory_bytes;
    *total = node()->memory_bytes;
    return *unused = used < *total ? *total - used : 0, cudaSuccess;
}

cudaError_t cudaMalloc(void **out, size_t bytes) {
    size_t unused, total;
    cudaMemGetInfo(&unused, &total);
    if (bytes > unused) return cudaErrorMemoryAllocation;
    node()->contexts[context()].memory_bytes += bytes;
    return *out = remember(reserve(bytes, MAP_SHARED), bytes, context()), cudaSuccess;
}

cudaError_t cudaHostAlloc(void **out, size_t bytes, unsigned flags) {
    return context(), *out = remember(reserve(bytes, MAP_SHARED), bytes, -1), cudaSuccess;
}

cudaError_t cudaFree(void *start) {
    cudaDeviceSynchronize();
    Block block = find(start, true);
    if (block.start && block.context >= 0) node()->contexts[block.context].memory_bytes -= block.bytes;
    if (block.start) munmap(block.start, block.bytes);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *start) { return cudaFree(start); }
cudaError_t cudaHostRegister(void *start, size_t bytes, unsigned flags) { return remember(start, bytes, -1), cudaSuccess; }
cudaError_t cudaHostUnregister(void *start) { return find(start, true), cudaSuccess; }

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *address) {
    Block block = find(address, false);
    *out = (struct cudaPointerAttributes){0};
    out->type = !block.start ? cudaMemoryTypeUnregistered : block.context < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    while (out->type == cudaMemoryTypeDevice && physical_gpu(out->device) != node()->contexts[block.context].gpu) out->device++;
    return cudaSuccess;
}

/* As in CUDA, a copy to pageable memory waits for the stream, and so does a large one from it.
   A copy above REAL_BYTES moves nothing, and leaves zeros on the host. */
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind direction, cudaStream_t stream) {
    Block target = find(to, false), source = find(from, false);
    bool to_host = !target.start || target.context < 0, from_host = !source.start || source.context < 0;
    bool large = bytes > REAL_BYTES;
    Op op = {.kind = to_host || from_host ? COPY : ELEMENTWISE, .to = (uint64_t)to, .from = (uint64_t)from, .bytes = bytes};
    op.size_s = bytes / (op.kind == COPY ? PCIE_BYTES_PER_S : DRAM_BYTES_PER_S);
    launch(stream, &op, 1, source.start || large ? NULL : from);
    if (to_host && large) memset(to, 0, bytes);
    return !target.start || (!source.start && large) ? cudaStreamSynchronize(stream) : cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind direction) {
    return cudaMemcpyAsync(to, from, bytes, direction, NULL), cudaStreamSynchronize(NULL);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t bytes, cudaStream_t stream) {
    return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
    static const char zeros[REAL_BYTES];
    Op op = {.kind = ELEMENTWISE, .size_s = bytes / DRAM_BYTES_PER_S, .to = (uint64_t)to, .bytes = bytes};
    op.from = value ? 0 : (uint64_t)zeros;
    return launch(stream, &op, 1, NULL), cudaSuccess;
}

cudaError_t cudaMemset(void *to, int value, size_t bytes) { return cudaMemsetAsync(to, value, bytes, NULL); }
