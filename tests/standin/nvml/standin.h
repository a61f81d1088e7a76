/* What the files of the stand-in libnvidia-ml.so.1 share. */
#ifndef STANDIN_H
#define STANDIN_H

#define _GNU_SOURCE
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Otherwise the header renames nvmlInit to nvmlInit_v2 and so on, and the old symbols cannot be defined. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>

#pragma GCC visibility push(hidden)

enum { MAX_GPUS = 64, MAX_MIG_SLOTS = 16, NONE = -1 };
#define NO_INSTANCE 0xFFFFFFFFu

typedef unsigned long long u64;

#define LIST(type) struct { type *items; size_t count; }
#define EACH(item, list) \
    for (__auto_type item = (list).items; item && item < (list).items + (list).count; item++)

/* scenario.c: the scenario file, parsed. Pointers into it are good only until the lock is released. */

typedef struct { const char *name, *value; } Figure;
typedef struct { const char *lists; unsigned pid; u64 memory; unsigned sm, mem, enc, dec; } Process;
typedef struct { unsigned pid; long long age_us; unsigned sm, mem, enc, dec; } Sample;
typedef struct { const char *glob; nvmlReturn_t error; u64 delay_us; bool hang, crash; } Fault;

/* The system, a GPU or a MIG device. */
typedef struct Section {
    LIST(Figure) figures;
    LIST(Process) processes;
    LIST(Sample) samples;
    LIST(Fault) faults;
    LIST(u64) xids;
    struct Section *migs[MAX_MIG_SLOTS];
} Section;

typedef struct {
    char *text;
    Section *system;
    Section *gpus[MAX_GPUS];
    int gpu_count;
} Scenario;

extern Scenario scenario;

void refresh_scenario(void);
const char *figure(const Section *section, const char *name); /* NULL when the scenario leaves it out */
u64 number(const Section *section, const char *name);         /* 0 when the scenario leaves it out */
nvmlReturn_t answer_uint(const Section *section, const char *name, unsigned *out);
nvmlReturn_t answer_u64(const Section *section, const char *name, u64 *out);
nvmlReturn_t answer_text(const Section *section, const char *name, char *out, unsigned length);

/* counters.c: cumulative figures that grow at a rate from the scenario. */

typedef enum { ENERGY, NVLINK_TX, NVLINK_RX, COUNTER_COUNT } Counter;

void advance_counters(int gpu, u64 until_us);
nvmlReturn_t answer_counter(int gpu, Counter counter, u64 *out);

/* handles.c */

typedef struct {
    int index, slot; /* slot is NONE for a whole GPU */
    Section *gpu;    /* the physical GPU */
    Section *self;   /* what the handle names: the GPU, or one of its MIG devices */
} Device;

nvmlDevice_t handle_of(int index, int slot);
int gpu_index_of(nvmlDevice_t handle); /* NONE for a pointer that was never a handle */
bool resolve(nvmlDevice_t handle, Device *device);
bool mig_enabled(const Device *device);
bool hidden_by_mig(const Device *device);

/* calls.c: what every call goes through. One lock guards all state, and is released for every wait. */

extern unsigned init_count;

u64 now_us(void);
u64 monotonic_us(void);
int lock(void);
void unlock(int *guard);
void sleep_unlocked(u64 duration_us);
nvmlReturn_t enter_init(const char *function);
nvmlReturn_t enter(const char *function, int gpu);

#define LOCK_UNTIL_RETURN int guard __attribute__((cleanup(unlock))) = lock()
#define TRY(call) do { nvmlReturn_t result = (call); if (result != NVML_SUCCESS) return result; } while (0)
#define REQUIRE(condition) do { if (!(condition)) return NVML_ERROR_INVALID_ARGUMENT; } while (0)
#define SUPPORTED_IF(condition) do { if (!(condition)) return NVML_ERROR_NOT_SUPPORTED; } while (0)

#define ENTER_SYSTEM() LOCK_UNTIL_RETURN; TRY(enter(__func__, NONE))

/* Declares `device`. */
#define ENTER_DEVICE(handle)                    \
    LOCK_UNTIL_RETURN;                          \
    TRY(enter(__func__, gpu_index_of(handle))); \
    Device device;                              \
    REQUIRE(resolve(handle, &device))

/* Defines a call that hands out one figure of an unsigned or enum type. */
#define UINT_QUERY(function, type, name)                        \
    nvmlReturn_t function(nvmlDevice_t handle, type *out) {     \
        ENTER_DEVICE(handle);                                   \
        return answer_uint(device.self, name, (unsigned *)out); \
    }

#pragma GCC visibility pop

#endif
