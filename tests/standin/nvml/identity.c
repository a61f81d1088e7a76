/* Finding devices, and what they are. */
#include "standin.h"

#include <strings.h>

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    ENTER_SYSTEM();
    REQUIRE(count);
    *count = scenario.gpu_count;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *handle) {
    LOCK_UNTIL_RETURN;
    TRY(enter(__func__, index < MAX_GPUS ? (int)index : NONE));
    REQUIRE(handle && index < (unsigned)scenario.gpu_count);
    *handle = handle_of(index, NONE);
    return NVML_SUCCESS;
}

static nvmlDevice_t find_by_uuid(const char *uuid) {
    for (int index = 0; index < scenario.gpu_count; index++) {
        for (int slot = NONE; slot < MAX_MIG_SLOTS; slot++) {
            Device device;
            const char *own = resolve(handle_of(index, slot), &device) ? figure(device.self, "uuid") : NULL;
            if (own && !strcmp(own, uuid)) return handle_of(index, slot);
        }
    }
    return NULL;
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *handle) {
    LOCK_UNTIL_RETURN;
    nvmlDevice_t found = uuid ? find_by_uuid(uuid) : NULL;
    TRY(enter(__func__, gpu_index_of(found)));
    REQUIRE(uuid && handle);
    if (!found) return NVML_ERROR_NOT_FOUND;
    *handle = found;
    return NVML_SUCCESS;
}

/* PyTorch asks for this when it lists the users of a GPU that has run out of memory. */
nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, nvmlDevice_t *handle) {
    ENTER_SYSTEM();
    REQUIRE(bus_id && handle);
    Device device;
    for (int index = 0; index < MAX_GPUS && resolve(handle_of(index, NONE), &device); index++)
        if (!strcasecmp(figure(device.self, "pci_bus_id") ?: "", bus_id)) return *handle = handle_of(index, NONE), NVML_SUCCESS;
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t handle, unsigned *index) {
    ENTER_DEVICE(handle);
    REQUIRE(index);
    *index = device.slot == NONE ? device.index : device.slot;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t handle, char *name, unsigned length) {
    ENTER_DEVICE(handle);
    return answer_text(device.self, "name", name, length);
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t handle, char *uuid, unsigned length) {
    ENTER_DEVICE(handle);
    return answer_text(device.self, "uuid", uuid, length);
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t handle, nvmlPciInfo_t *pci) {
    ENTER_DEVICE(handle);
    REQUIRE(pci);
    nvmlPciInfo_t info = {
        .pciDeviceId = number(device.self, "pci_device_id"),
        .pciSubSystemId = number(device.self, "pci_subsystem_id"),
    };
    TRY(answer_text(device.self, "pci_bus_id", info.busId, sizeof info.busId));
    sscanf(info.busId, "%x:%x:%x", &info.domain, &info.bus, &info.device);
    snprintf(info.busIdLegacy, sizeof info.busIdLegacy, NVML_DEVICE_PCI_BUS_ID_LEGACY_FMT, info.domain & 0xFFFF,
             info.bus & 0xFF, info.device & 0xFF);
    *pci = info;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t handle, nvmlComputeMode_t *mode) {
    ENTER_DEVICE(handle);
    REQUIRE(mode);
    SUPPORTED_IF(device.slot != NONE || !mig_enabled(&device));
    return answer_uint(device.gpu, "compute_mode", (unsigned *)mode);
}

UINT_QUERY(nvmlDeviceGetMinorNumber, unsigned, "minor")
UINT_QUERY(nvmlDeviceGetPersistenceMode, nvmlEnableState_t, "persistence_mode")
