/* The memory that a simulated node's ranks share with its engine. Times are CLOCK_MONOTONIC, in seconds. */
#include <stdint.h>
#include <time.h>

enum { MOST_RANKS = 8, QUEUE_LENGTH = 1024 }; /* CUDA's launch queue holds about as many */
enum Kind { MATMUL, ELEMENTWISE, COPY, COLLECTIVE, WAITING, KINDS };

typedef struct {
    int kind;
    double launched_at;
} Kernel;

/* Only the rank writes `launched` and the queue, and only the engine the rest, so a stopped rank holds no lock. */
typedef struct {
    uint64_t launched, finished;
    Kernel queue[QUEUE_LENGTH];
    double reached;       /* the time up to which `spent` accounts */
    double progress;      /* of the first kernel */
    double spent[KINDS];  /* WAITING is a collective that spins for a peer */
    double takes[KINDS];  /* a kernel's time on this GPU */
} Stream;

typedef struct {
    int ranks, ended;
    double remote_step;      /* ranks on other nodes come to a collective this long after the last one */
    double collective_ended;
    Stream streams[MOST_RANKS];
} Node;

#define LOAD(field) __atomic_load_n(&(field), __ATOMIC_ACQUIRE)
#define STORE(field, value) __atomic_store_n(&(field), (value), __ATOMIC_RELEASE)

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}
