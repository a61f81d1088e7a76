/* Xid events. The scenario lists each GPU's Xids, and a set remembers how far it has read. */
#include "standin.h"

enum { POLL_US = 10000 };

struct nvmlEventSet_st {
    nvmlEventSet_t next;
    struct { bool registered; size_t seen; } gpus[MAX_GPUS];
};

static nvmlEventSet_t live_sets;

/* The link that points at a live set, or NULL. */
static nvmlEventSet_t *link_to(nvmlEventSet_t set) {
    for (nvmlEventSet_t *link = &live_sets; *link; link = &(*link)->next)
        if (*link == set) return link;
    return NULL;
}

nvmlReturn_t nvmlDeviceGetSupportedEventTypes(nvmlDevice_t handle, u64 *types) {
    ENTER_DEVICE(handle);
    return answer_u64(device.self, "event_types", types);
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *out) {
    ENTER_SYSTEM();
    REQUIRE(out);
    nvmlEventSet_t set = calloc(1, sizeof *set);
    if (!set) return NVML_ERROR_MEMORY;
    set->next = live_sets;
    *out = live_sets = set;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) {
    ENTER_SYSTEM();
    nvmlEventSet_t *link = link_to(set);
    REQUIRE(link);
    *link = set->next;
    free(set);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t handle, u64 types, nvmlEventSet_t set) {
    ENTER_DEVICE(handle);
    REQUIRE(link_to(set) && !(types & ~(u64)nvmlEventTypeAll));
    SUPPORTED_IF(figure(device.self, "event_types") && !(types & ~number(device.self, "event_types")));
    if (types & nvmlEventTypeXidCriticalError && !set->gpus[device.index].registered) {
        set->gpus[device.index].registered = true;
        set->gpus[device.index].seen = device.gpu->xids.count;
    }
    return NVML_SUCCESS;
}

static bool next_event(nvmlEventSet_t set, nvmlEventData_t *event) {
    for (int index = 0; index < scenario.gpu_count; index++) {
        const Section *gpu = scenario.gpus[index];
        if (!set->gpus[index].registered || set->gpus[index].seen >= gpu->xids.count) continue;
        *event = (nvmlEventData_t){
            .device = handle_of(index, NONE),
            .eventType = nvmlEventTypeXidCriticalError,
            .eventData = gpu->xids.items[set->gpus[index].seen++],
            .gpuInstanceId = NO_INSTANCE,
            .computeInstanceId = NO_INSTANCE,
        };
        return true;
    }
    return false;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *event, unsigned timeout_ms) {
    ENTER_SYSTEM();
    u64 deadline_us = monotonic_us() + timeout_ms * 1000ull;
    while (init_count) {
        REQUIRE(event && link_to(set));
        if (next_event(set, event)) return NVML_SUCCESS;
        u64 now = monotonic_us();
        if (now >= deadline_us) return NVML_ERROR_TIMEOUT;
        sleep_unlocked(deadline_us - now < POLL_US ? deadline_us - now : POLL_US);
    }
    return NVML_ERROR_UNINITIALIZED;
}
