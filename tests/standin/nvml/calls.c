/* What every call goes through: the lock, the call log, the init check and the scenario's faults. */
#include "standin.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

enum { HANG_POLL_US = 10000 };

unsigned init_count;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static u64 clock_us(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000ull + time.tv_nsec / 1000;
}

u64 now_us(void) { return clock_us(CLOCK_REALTIME); }

u64 monotonic_us(void) { return clock_us(CLOCK_MONOTONIC); }

int lock(void) {
    pthread_mutex_lock(&mutex);
    refresh_scenario();
    return 0;
}

void unlock(int *guard) {
    (void)guard;
    pthread_mutex_unlock(&mutex);
}

void sleep_unlocked(u64 duration_us) {
    struct timespec left = {.tv_sec = duration_us / 1000000, .tv_nsec = duration_us % 1000000 * 1000};
    unlock(NULL);
    while (nanosleep(&left, &left) && errno == EINTR) {}
    lock();
}

static void before_fork(void) { pthread_mutex_lock(&mutex); }

static void in_parent(void) { unlock(NULL); }

/* A forked child has to initialize again. */
static void in_child(void) {
    init_count = 0;
    unlock(NULL);
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(before_fork, in_parent, in_child); }

static void log_call(const char *function, int gpu) {
    const char *path = figure(scenario.system, "call_log");
    int log = path ? open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666) : -1;
    if (log < 0) return;
    dprintf(log, "%s %d %d\n", function, gpu, getpid());
    close(log);
}

static void add_matching(Fault *sum, const Section *section, const char *function) {
    EACH(fault, section->faults) {
        if (fnmatch(fault->glob, function, 0)) continue;
        if (!sum->error) sum->error = fault->error;
        sum->delay_us += fault->delay_us;
        sum->hang |= fault->hang;
        sum->crash |= fault->crash;
    }
}

static Fault fault_for(const char *function, int gpu) {
    Fault sum = {0};
    add_matching(&sum, scenario.system, function);
    if (gpu != NONE && gpu < scenario.gpu_count) add_matching(&sum, scenario.gpus[gpu], function);
    return sum;
}

static void crash(void) {
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    raise(SIGSEGV);
    /* A handler returned. A real fault would strike again. */
    signal(SIGSEGV, SIG_DFL);
    raise(SIGSEGV);
}

static nvmlReturn_t suffer_faults(const char *function, int gpu) {
    Fault fault = fault_for(function, gpu);
    if (fault.delay_us) sleep_unlocked(fault.delay_us);
    while (fault.hang) {
        sleep_unlocked(HANG_POLL_US);
        fault = fault_for(function, gpu);
    }
    if (fault.crash) crash();
    return fault.error;
}

nvmlReturn_t enter_init(const char *function) {
    if (!scenario.system) return NVML_ERROR_DRIVER_NOT_LOADED;
    log_call(function, NONE);
    return suffer_faults(function, NONE);
}

nvmlReturn_t enter(const char *function, int gpu) {
    if (scenario.system) log_call(function, gpu);
    if (!init_count) return NVML_ERROR_UNINITIALIZED;
    TRY(suffer_faults(function, gpu));
    /* Another thread may have shut down during a wait. */
    return init_count ? NVML_SUCCESS : NVML_ERROR_UNINITIALIZED;
}
