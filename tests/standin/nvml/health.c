/* ECC, remapped rows and retired pages. */
#include "standin.h"

UINT_QUERY(nvmlDeviceGetRetiredPagesPendingStatus, nvmlEnableState_t, "retired_pages_pending")

nvmlReturn_t nvmlDeviceGetEccMode(nvmlDevice_t handle, nvmlEnableState_t *current, nvmlEnableState_t *pending) {
    ENTER_DEVICE(handle);
    REQUIRE(current && pending);
    TRY(answer_uint(device.self, "ecc_mode", (unsigned *)current));
    *pending = *current;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t handle, nvmlMemoryErrorType_t error,
                                         nvmlEccCounterType_t counter, u64 *count) {
    static const char *const names[NVML_MEMORY_ERROR_TYPE_COUNT][NVML_ECC_COUNTER_TYPE_COUNT] = {
        [NVML_MEMORY_ERROR_TYPE_CORRECTED] = {"ecc_corrected", "ecc_corrected_aggregate"},
        [NVML_MEMORY_ERROR_TYPE_UNCORRECTED] = {"ecc_uncorrected", "ecc_uncorrected_aggregate"},
    };
    ENTER_DEVICE(handle);
    REQUIRE(count && (unsigned)error < NVML_MEMORY_ERROR_TYPE_COUNT && (unsigned)counter < NVML_ECC_COUNTER_TYPE_COUNT);
    SUPPORTED_IF(number(device.self, "ecc_mode") && names[error][counter]);
    return answer_u64(device.self, names[error][counter], count);
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t handle, unsigned *corrected, unsigned *uncorrected,
                                       unsigned *pending, unsigned *failed) {
    ENTER_DEVICE(handle);
    REQUIRE(corrected && uncorrected && pending && failed);
    for (int slot = 0; slot < MAX_MIG_SLOTS; slot++) SUPPORTED_IF(!device.gpu->migs[slot]);
    TRY(answer_uint(device.self, "remapped_corrected", corrected));
    TRY(answer_uint(device.self, "remapped_uncorrected", uncorrected));
    TRY(answer_uint(device.self, "remap_pending", pending));
    return answer_uint(device.self, "remap_failed", failed);
}
