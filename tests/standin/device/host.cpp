// Makes PyTorch's CPU ops behave as CUDA's do. It hooks the dispatcher, so the Python stack gains no frame.
#include "node.h"

#include <ATen/record_function.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <set>
#include <string_view>

namespace {

Stream *stream;
bool blocking_sync;
thread_local int inside_op, inside_loader, inside_optimizer;

const std::set<std::string_view> MATMULS = {
    "aten::linear", "aten::matmul", "aten::mm", "aten::addmm", "aten::bmm", "aten::conv2d",
    "aten::convolution_backward", "aten::scaled_dot_product_attention"};
const std::set<std::string_view> READS = {"aten::item", "aten::is_nonzero", "aten::nonzero", "aten::equal"};
const std::set<std::string_view> VIEWS = {
    "aten::t", "aten::view", "aten::reshape", "aten::transpose", "aten::detach", "aten::as_strided", "aten::select",
    "aten::slice", "aten::expand", "aten::permute", "aten::squeeze", "aten::unsqueeze", "aten::empty", "aten::alias"};

void spin_until_at_most(uint64_t queued) {
    while (stream->launched - LOAD(stream->finished) > queued)
        if (blocking_sync) usleep(2000);
}

void launch(Kind kind) {
    spin_until_at_most(QUEUE_LENGTH - 1);
    stream->queue[stream->launched % QUEUE_LENGTH] = {kind, now()};
    STORE(stream->launched, stream->launched + 1);
}

bool is_non_blocking(const at::RecordFunction &op) {
    for (const auto &argument : op.inputs())
        if (argument.isBool()) return argument.toBool();
    return false;
}

void issue(const at::RecordFunction &op, std::string_view name) {
    if (name.starts_with("c10d::")) {
        launch(COLLECTIVE);
        if (name == "c10d::barrier") spin_until_at_most(0);
    } else if (READS.contains(name)) {
        if (!inside_optimizer) spin_until_at_most(0);  // its step counters stay on the host
    } else if (name == "aten::to") {
        launch(COPY);
        if (!is_non_blocking(op)) spin_until_at_most(0);
    } else if (!VIEWS.contains(name)) {
        launch(MATMULS.contains(name) ? MATMUL : ELEMENTWISE);
    }
}

int *depth_of(std::string_view name) {
    if (name.starts_with("aten::") || name.starts_with("c10d::")) return &inside_op;
    if (name.starts_with("enumerate(DataLoader)")) return &inside_loader;
    return name.starts_with("Optimizer.step") ? &inside_optimizer : nullptr;
}

// A scope that Python opens ends in another call than it began in, so each remembers what it counted.
struct Entered : at::ObserverContext {
    int *depth;
};

std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction &op) {
    auto entered = std::make_unique<Entered>();
    entered->depth = depth_of(op.name());
    if (stream && entered->depth == &inside_op && !inside_op && !inside_loader) issue(op, op.name());
    if (entered->depth) ++*entered->depth;
    return entered;
}

void leave(const at::RecordFunction &, at::ObserverContext *entered) {
    if (int *depth = static_cast<Entered *>(entered)->depth) --*depth;
}

}  // namespace

extern "C" int attach(const char *path, int rank) {
    int file = open(path, O_RDWR);
    void *memory = mmap(nullptr, sizeof(Node), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory == MAP_FAILED) return -1;
    close(file);
    stream = &static_cast<Node *>(memory)->streams[rank];
    blocking_sync = getenv("SIMULATED_BLOCKING_SYNC");
    pthread_atfork(nullptr, nullptr, [] { stream = nullptr; });  // loader workers have no device
    at::addGlobalCallback(at::RecordFunctionCallback(enter, leave).needsInputs(true));
    return 0;
}
