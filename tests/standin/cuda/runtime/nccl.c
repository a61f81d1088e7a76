/* NCCL. A call queues a kernel that spins until every member has reached the same call, and returns at once.
   Ranks past the node's number of GPUs are on other nodes: no process plays them, and the engine makes them arrive. */
#include "runtime.h"

#include <nccl.h>
#include <sys/random.h>

#define BYTES_PER_S 40e9
enum { MOST_FUSED = 512 };
enum Call { ALL_REDUCE, REDUCE, BROADCAST_CALL, ALL_GATHER, GATHER_CALL, REDUCE_SCATTER, ALL_TO_ALL, POINT_TO_POINT };

struct ncclComm {
    uint64_t id, calls, splits, sends[MOST_GPUS + 1], receives[MOST_GPUS + 1];
    int context, index, rank, size, local_size;
};

static atomic_int communicator_count;
static __thread struct { int depth, count; Op ops[MOST_FUSED]; cudaStream_t streams[MOST_FUSED]; } *group;

static uint64_t mix(uint64_t seed, uint64_t value) {
    seed = (seed ^ value) * 0x9e3779b97f4a7c15;
    return seed ^ seed >> 29;
}

/* Announces this rank, and sleeps until all local ones have. Fills `all`, by rank. */
static void gather_arrivals(uint64_t id, int rank, int color, int key, int local_size, Arrival **all) {
    Arrival *own = &node()->arrivals[next_row(&node()->arrival_count, MOST_ARRIVALS, "ranks of communicators")];
    own->rank = rank, own->color = color, own->key = key;
    own->id = id;
    for (int count = 0; count < local_size; usleep(1000)) {
        count = 0;
        for (Arrival *each = node()->arrivals; each < node()->arrivals + node()->arrival_count; each++)
            if (each->id == id && each->rank < local_size) all[each->rank] = each, count++;
    }
}

static ncclComm_t make(uint64_t id, int rank, int size, int local_size) {
    int index = next_row(&communicator_count, MOST_COMMUNICATORS, "communicators");
    struct ncclComm made = {.id = id, .context = context(), .index = index, .rank = rank, .size = size, .local_size = local_size};
    return memcpy(malloc(sizeof made), &made, sizeof made);
}

ncclResult_t ncclGetVersion(int *version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
ncclResult_t ncclGetUniqueId(ncclUniqueId *id) { return getrandom(id, sizeof *id, 0) < 0 ? ncclSystemError : ncclSuccess; }
const char *ncclGetErrorString(ncclResult_t error) { return "simulated error"; }
const char *ncclGetLastError(ncclComm_t comm) { return ""; }

ncclResult_t ncclCommInitRank(ncclComm_t *out, int size, ncclUniqueId unique, int rank) {
    uint64_t id;
    memcpy(&id, &unique, sizeof id);
    int local_size = size < node()->gpu_count ? size : node()->gpu_count;
    if (rank >= local_size) return ncclInvalidUsage;
    gather_arrivals(id, rank, 0, 0, local_size, (Arrival *[MOST_GPUS]){0});
    return *out = make(id, rank, size, local_size), ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *out, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
    return ncclCommInitRank(out, size, id, rank);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t *out, int size, int rank, int count, ncclUniqueId *ids, ncclConfig_t *config) {
    return ncclCommInitRank(out, size, ids[0], rank);
}

/* Every other node splits as this one does. */
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t *out, ncclConfig_t *config) {
    uint64_t id = mix(parent->id, ++parent->splits);
    Arrival *all[MOST_GPUS];
    gather_arrivals(id, parent->rank, color, key, parent->local_size, all);
    int rank = 0, count = 0;
    for (int other = 0; other < parent->local_size; other++) {
        if (all[other]->color != color) continue;
        count++;
        rank += all[other]->key < key || (all[other]->key == key && other < parent->rank);
    }
    *out = color == NCCL_SPLIT_NOCOLOR ? NULL : make(mix(id, color), rank, count * parent->size / parent->local_size, count);
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) { return *error = ncclSuccess; }
ncclResult_t ncclCommCount(ncclComm_t comm, int *size) { return *size = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank) { return *rank = comm->rank, ncclSuccess; }

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    if (comm) node()->contexts[comm->context].aborted[comm->index] = true;
    return ncclSuccess;
}

ncclResult_t ncclGroupStart(void) {
    group = group ?: calloc(1, sizeof *group);
    return group->depth++, ncclSuccess;
}

/* Neighbouring calls on one stream become one kernel, so a send and a receive in a group cannot block each other. */
ncclResult_t ncclGroupEnd(void) {
    if (--group->depth) return ncclSuccess;
    for (int first = 0, end = 0; first < group->count; first = end) {
        while (end < group->count && group->streams[end] == group->streams[first]) end++;
        group->ops[first].collective.fused = end - first;
        launch(group->streams[first], &group->ops[first], end - first, NULL);
    }
    return group->count = 0, ncclSuccess;
}

static Op describe(enum Call call, enum Pattern pattern, const void *from, void *to, size_t count, ncclDataType_t type, int root,
                   ncclComm_t comm) {
    size_t bytes = count * (int[]){1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1}[type];
    return (Op){
        .kind = COLLECTIVE, .to = (uint64_t)to, .from = (uint64_t)from, .bytes = bytes,
        .size_s = bytes * (pattern >= GATHER ? comm->size : 1) / BYTES_PER_S,
        .collective = {.meeting = comm->id, .signature = mix(mix(mix(call + 1, bytes), type), root), .calls = &comm->calls,
                       .pattern = pattern, .communicator = comm->index, .rank = comm->rank, .root = root, .size = comm->size,
                       .local_size = comm->local_size}};
}

static ncclResult_t submit(Op op, cudaStream_t stream) {
    ncclGroupStart();
    if (group->count == MOST_FUSED) return ncclGroupEnd(), ncclInvalidUsage;
    group->ops[group->count] = op, group->streams[group->count++] = stream;
    return ncclGroupEnd();
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    return submit(describe(ALL_REDUCE, KEEP, from, to, count, type, 0, comm), stream);
}

ncclResult_t ncclReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
    return submit(describe(REDUCE, KEEP, from, comm->rank == root ? to : NULL, count, type, root, comm), stream);
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
    return submit(describe(BROADCAST_CALL, BROADCAST, from, to, count, type, root, comm), stream);
}

ncclResult_t ncclBcast(void *data, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
    return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
    return submit(describe(ALL_GATHER, GATHER, from, to, count, type, 0, comm), stream);
}

ncclResult_t ncclGather(const void *from, void *to, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
    return submit(describe(GATHER_CALL, GATHER, from, comm->rank == root ? to : NULL, count, type, root, comm), stream);
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    return submit(describe(REDUCE_SCATTER, SCATTER, from, to, count, type, 0, comm), stream);
}

ncclResult_t ncclAlltoAll(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
    return submit(describe(ALL_TO_ALL, EXCHANGE, from, to, count, type, 0, comm), stream);
}

/* A broadcast between two ranks. Each direction of each pair numbers its own calls. */
static ncclResult_t pass(const void *from, void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream, bool sends) {
    int sender = sends ? comm->rank : peer, receiver = sends ? peer : comm->rank;
    bool local = peer < comm->local_size;
    Op op = describe(POINT_TO_POINT, BROADCAST, from, to, count, type, sender, comm);
    op.collective.meeting = mix(mix(comm->id, sender + 1), receiver + 1);
    op.collective.calls = &(sends ? comm->sends : comm->receives)[local ? peer : MOST_GPUS];
    op.collective.size = 2, op.collective.local_size = local ? 2 : 1;
    return submit(op, stream);
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    return pass(from, NULL, count, type, peer, comm, stream, true);
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    return pass(NULL, to, count, type, peer, comm, stream, false);
}
