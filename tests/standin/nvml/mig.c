/* MIG mode and MIG device handles. */
#include "standin.h"

UINT_QUERY(nvmlDeviceGetGpuInstanceId, unsigned, "gpu_instance_id")
UINT_QUERY(nvmlDeviceGetComputeInstanceId, unsigned, "compute_instance_id")

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t handle, unsigned *current, unsigned *pending) {
    ENTER_DEVICE(handle);
    REQUIRE(current && pending);
    TRY(answer_uint(device.self, "mig_mode", current));
    *pending = *current;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t handle, unsigned *count) {
    ENTER_DEVICE(handle);
    REQUIRE(count);
    *count = mig_enabled(&device) ? number(device.self, "mig_slots") : 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t handle, unsigned slot, nvmlDevice_t *mig) {
    ENTER_DEVICE(handle);
    REQUIRE(mig && device.slot == NONE);
    SUPPORTED_IF(mig_enabled(&device));
    REQUIRE(slot < number(device.gpu, "mig_slots") && slot < MAX_MIG_SLOTS);
    if (!device.gpu->migs[slot]) return NVML_ERROR_NOT_FOUND;
    *mig = handle_of(device.index, slot);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceIsMigDeviceHandle(nvmlDevice_t handle, unsigned *is_mig) {
    ENTER_DEVICE(handle);
    REQUIRE(is_mig);
    *is_mig = device.slot != NONE;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvmlDevice_t handle, nvmlDevice_t *parent) {
    ENTER_DEVICE(handle);
    REQUIRE(parent && device.slot != NONE);
    *parent = handle_of(device.index, NONE);
    return NVML_SUCCESS;
}
