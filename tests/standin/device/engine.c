/* Runs each rank's kernels in order. It keeps time by arithmetic, so a late wake-up delays news, not the GPU. */
#include "node.h"

#include <math.h>
#include <stddef.h>
#include <unistd.h>

static Kernel *first(Stream *stream) {
    return stream->finished < LOAD(stream->launched) ? &stream->queue[stream->finished % QUEUE_LENGTH] : NULL;
}

/* False if the kernel is still running at `until`. */
static int work(Stream *stream, int kind, double takes, double until) {
    double left = takes - stream->progress, step = fmax(fmin(left, until - stream->reached), 0);
    stream->spent[kind] += step;
    stream->reached += step;
    stream->progress = step < left ? stream->progress + step : 0;
    if (step >= left) STORE(stream->finished, stream->finished + 1);
    return step >= left;
}

/* True if it has come to a collective. */
static int run_alone(Stream *stream, double until) {
    for (Kernel *kernel; (kernel = first(stream));) {
        stream->reached = fmax(stream->reached, kernel->launched_at);
        if (kernel->kind == COLLECTIVE) return 1;
        if (!work(stream, kernel->kind, stream->takes[kernel->kind], until)) break;
    }
    return 0;
}

static void wait_until(Stream *stream, double time) {
    stream->spent[WAITING] += fmax(time - stream->reached, 0);
    stream->reached = fmax(stream->reached, time);
}

static void advance(Node *node, double until) {
    for (int finished = 1; finished;) {
        int arrived[MOST_RANKS], count = 0;
        double last = 0, slowest = 0;
        for (int rank = 0; rank < node->ranks; rank++) {
            count += arrived[rank] = run_alone(&node->streams[rank], until);
            last = fmax(last, node->streams[rank].reached);
            slowest = fmax(slowest, node->streams[rank].takes[COLLECTIVE]);
        }
        finished = 0;
        double remote = node->collective_ended + node->remote_step;
        int all = count == node->ranks && remote <= until;
        for (int rank = 0; rank < node->ranks; rank++)
            if (arrived[rank]) wait_until(&node->streams[rank], all ? fmax(last, remote) : until);
        for (int rank = 0; all && rank < node->ranks; rank++)
            finished = work(&node->streams[rank], COLLECTIVE, slowest, until);
        if (finished) node->collective_ended = node->streams[0].reached;
    }
}

void run(Node *node, int ranks) {
    for (node->ranks = ranks; !LOAD(node->ended); usleep(500)) advance(node, now());
}

void end(Node *node) { STORE(node->ended, 1); }
size_t node_size(void) { return sizeof(Node); }
void set_time(Node *node, int rank, int kind, double seconds) { node->streams[rank].takes[kind] = seconds; }
void set_remote_step(Node *node, double seconds) { node->remote_step = seconds; }
double spent(Node *node, int rank, int kind) { return node->streams[rank].spent[kind]; }
