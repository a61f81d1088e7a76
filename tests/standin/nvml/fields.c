/* Field values: one call, with a result for each value. */
#include "standin.h"

#define ALL_LINKS 0xFFFFFFFFu

static nvmlReturn_t read_uint(const Device *device, const char *name, nvmlFieldValue_t *field) {
    field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
    return answer_uint(device->self, name, &field->value.uiVal);
}

/* Traffic is spread evenly over the links. */
static nvmlReturn_t read_nvlink(const Device *device, Counter counter, nvmlFieldValue_t *field) {
    u64 links = number(device->self, "nvlinks"), total_kib;
    SUPPORTED_IF(links);
    REQUIRE(field->scopeId == ALL_LINKS || field->scopeId < links);
    TRY(answer_counter(device->index, counter, &total_kib));
    field->valueType = NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
    field->value.ullVal = field->scopeId == ALL_LINKS ? total_kib : total_kib / links;
    return NVML_SUCCESS;
}

static nvmlReturn_t read_field(const Device *device, nvmlFieldValue_t *field) {
    REQUIRE(field->fieldId > 0 && field->fieldId < NVML_FI_MAX);
    switch (field->fieldId) {
    case NVML_FI_DEV_MEMORY_TEMP: return read_uint(device, "memory_temperature_c", field);
    case NVML_FI_DEV_NVLINK_LINK_COUNT: return read_uint(device, "nvlinks", field);
    case NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX: return read_nvlink(device, NVLINK_TX, field);
    case NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX: return read_nvlink(device, NVLINK_RX, field);
    case NVML_FI_DEV_GET_GPU_RECOVERY_ACTION: return read_uint(device, "recovery_action", field);
    default: return NVML_ERROR_NOT_SUPPORTED;
    }
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t handle, int count, nvmlFieldValue_t *fields) {
    ENTER_DEVICE(handle);
    REQUIRE(fields && count > 0);
    for (nvmlFieldValue_t *field = fields; field < fields + count; field++) {
        /* Junk shows up a caller that ignores nvmlReturn or valueType. */
        memset(&field->value, 0x5A, sizeof field->value);
        field->nvmlReturn = read_field(&device, field);
        field->timestamp = now_us();
        field->latencyUsec = 0;
    }
    return NVML_SUCCESS;
}
