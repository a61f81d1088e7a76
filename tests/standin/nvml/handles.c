/* A handle is an address in a table, so any pointer can be checked without following it. */
#include "standin.h"

#include <stdint.h>

enum { HANDLES_PER_GPU = 1 + MAX_MIG_SLOTS };

static char table[MAX_GPUS * HANDLES_PER_GPU];

static uintptr_t offset_of(nvmlDevice_t handle) { return (uintptr_t)handle - (uintptr_t)table; }

nvmlDevice_t handle_of(int index, int slot) { return (nvmlDevice_t)&table[index * HANDLES_PER_GPU + 1 + slot]; }

int gpu_index_of(nvmlDevice_t handle) {
    return offset_of(handle) < sizeof table ? (int)(offset_of(handle) / HANDLES_PER_GPU) : NONE;
}

bool resolve(nvmlDevice_t handle, Device *device) {
    device->index = gpu_index_of(handle);
    if (device->index == NONE || device->index >= scenario.gpu_count) return false;
    device->slot = (int)(offset_of(handle) % HANDLES_PER_GPU) - 1;
    device->gpu = scenario.gpus[device->index];
    device->self = device->slot == NONE ? device->gpu : device->gpu->migs[device->slot];
    return device->self != NULL;
}

bool mig_enabled(const Device *device) { return number(device->gpu, "mig_mode"); }

/* The memory and processes of a whole partitioned GPU need privileges. */
bool hidden_by_mig(const Device *device) {
    return device->slot == NONE && mig_enabled(device) && !number(device->gpu, "mig_privileged");
}
