/* Process lists and per-process utilization. */
#include "standin.h"

enum { COMPUTE = 'C', GRAPHICS = 'G', MPS = 'M' };

/* The _v3 entry of early 535 drivers. The v1 and v2 entries are prefixes of it. */
typedef struct { nvmlProcessInfo_v2_t info; u64 protected_memory; } WideEntry;

typedef struct { char *entries; size_t entry_size; unsigned capacity, count; } Buffer;

/* Counts every entry, and stores those that fit. */
static void put(Buffer *buffer, const void *entry) {
    if (buffer->count < buffer->capacity)
        memcpy(buffer->entries + buffer->count * buffer->entry_size, entry, buffer->entry_size);
    buffer->count++;
}

static nvmlReturn_t finish(const Buffer *buffer, unsigned *count) {
    *count = buffer->count;
    return buffer->count > buffer->capacity ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

static void put_processes(Buffer *buffer, const Section *owner, char list) {
    WideEntry entry = {.info = {.gpuInstanceId = NO_INSTANCE, .computeInstanceId = NO_INSTANCE}};
    answer_uint(owner, "gpu_instance_id", &entry.info.gpuInstanceId);
    answer_uint(owner, "compute_instance_id", &entry.info.computeInstanceId);
    EACH(process, owner->processes) {
        entry.info.pid = process->pid;
        entry.info.usedGpuMemory = process->memory;
        if (strchr(process->lists, list)) put(buffer, &entry);
    }
}

static nvmlReturn_t list_processes(const Device *device, char list, unsigned *count, void *entries, size_t size) {
    REQUIRE(count && (entries || !*count));
    SUPPORTED_IF(number(device->self, "process_lists"));
    if (hidden_by_mig(device)) return NVML_ERROR_NO_PERMISSION;
    Buffer buffer = {.entries = entries, .entry_size = size, .capacity = *count};
    put_processes(&buffer, device->self, list);
    for (int slot = 0; slot < MAX_MIG_SLOTS; slot++)
        if (device->self->migs[slot]) put_processes(&buffer, device->self->migs[slot], list);
    return finish(&buffer, count);
}

static size_t v3_entry_size(void) {
    return number(scenario.system, "early_535") ? sizeof(WideEntry) : sizeof(nvmlProcessInfo_t);
}

#define LIST_QUERY(function, list, type, size)                                   \
    nvmlReturn_t function(nvmlDevice_t handle, unsigned *count, type *entries) { \
        ENTER_DEVICE(handle);                                                    \
        return list_processes(&device, list, count, entries, size);              \
    }

#define LIST_QUERIES(function, list)                                                    \
    LIST_QUERY(function, list, nvmlProcessInfo_v1_t, sizeof(nvmlProcessInfo_v1_t))      \
    LIST_QUERY(function##_v2, list, nvmlProcessInfo_v2_t, sizeof(nvmlProcessInfo_v2_t)) \
    LIST_QUERY(function##_v3, list, nvmlProcessInfo_t, v3_entry_size())

LIST_QUERIES(nvmlDeviceGetComputeRunningProcesses, COMPUTE)
LIST_QUERIES(nvmlDeviceGetGraphicsRunningProcesses, GRAPHICS)
LIST_QUERIES(nvmlDeviceGetMPSComputeRunningProcesses, MPS)

/* These two exist to be looked up: an early 535 library has the first and lacks the second. */
nvmlReturn_t nvmlDeviceGetConfComputeMemSizeInfo(nvmlDevice_t handle, nvmlConfComputeMemSizeInfo_t *sizes) {
    ENTER_DEVICE(handle);
    REQUIRE(sizes);
    return NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetRunningProcessDetailList(nvmlDevice_t handle, nvmlProcessDetailList_t *list) {
    ENTER_DEVICE(handle);
    REQUIRE(list);
    return NVML_ERROR_NOT_SUPPORTED;
}

static void put_sample(Buffer *buffer, const Sample *sample, u64 now, u64 since_us) {
    nvmlProcessUtilizationSample_t entry = {
        .pid = sample->pid,
        .timeStamp = now - sample->age_us,
        .smUtil = sample->sm,
        .memUtil = sample->mem,
        .encUtil = sample->enc,
        .decUtil = sample->dec,
    };
    if (entry.timeStamp > since_us) put(buffer, &entry);
}

nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t handle, nvmlProcessUtilizationSample_t *samples,
                                             unsigned *count, u64 since_us) {
    ENTER_DEVICE(handle);
    REQUIRE(count);
    SUPPORTED_IF(!mig_enabled(&device) && number(device.self, "process_utilization"));
    Buffer buffer = {.entries = (char *)samples, .entry_size = sizeof *samples, .capacity = samples ? *count : 0};
    u64 now = now_us();
    EACH(process, device.self->processes) {
        Sample fresh = {process->pid, 0, process->sm, process->mem, process->enc, process->dec};
        if (fresh.sm || fresh.mem || fresh.enc || fresh.dec) put_sample(&buffer, &fresh, now, since_us);
    }
    if (number(device.self, "ignore_since")) since_us = 0;
    EACH(sample, device.self->samples) put_sample(&buffer, sample, now, since_us);
    TRY(finish(&buffer, count));
    return buffer.count ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}
