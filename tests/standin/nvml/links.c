/* PCIe and the state of NVLinks. NVLink traffic is in fields.c. */
#include "standin.h"

enum { PCIE_WINDOW_US = 20000 };

UINT_QUERY(nvmlDeviceGetCurrPcieLinkGeneration, unsigned, "pcie_generation")
UINT_QUERY(nvmlDeviceGetMaxPcieLinkGeneration, unsigned, "max_pcie_generation")
UINT_QUERY(nvmlDeviceGetCurrPcieLinkWidth, unsigned, "pcie_width")
UINT_QUERY(nvmlDeviceGetMaxPcieLinkWidth, unsigned, "max_pcie_width")
UINT_QUERY(nvmlDeviceGetPcieReplayCounter, unsigned, "pcie_replays")

nvmlReturn_t nvmlDeviceGetPcieThroughput(nvmlDevice_t handle, nvmlPcieUtilCounter_t counter, unsigned *kb_s) {
    ENTER_DEVICE(handle);
    REQUIRE((unsigned)counter < NVML_PCIE_UTIL_COUNT);
    TRY(answer_uint(device.self, counter == NVML_PCIE_UTIL_TX_BYTES ? "pcie_tx_kb_s" : "pcie_rx_kb_s", kb_s));
    sleep_unlocked(PCIE_WINDOW_US);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t handle, unsigned link, nvmlEnableState_t *active) {
    ENTER_DEVICE(handle);
    REQUIRE(active && link < NVML_NVLINK_MAX_LINKS);
    SUPPORTED_IF(link < number(device.self, "nvlinks"));
    *active = number(device.self, "nvlinks_down") >> link & 1 ? NVML_FEATURE_DISABLED : NVML_FEATURE_ENABLED;
    return NVML_SUCCESS;
}

/* PyTorch refuses a library that lacks these. */
#define UNSUPPORTED(function, ...) nvmlReturn_t function(__VA_ARGS__) { return NVML_ERROR_NOT_SUPPORTED; }
#pragma GCC diagnostic ignored "-Wunused-parameter"
UNSUPPORTED(nvmlDeviceGetNvLinkRemoteDeviceType, nvmlDevice_t handle, unsigned link, nvmlIntNvLinkDeviceType_t *type)
UNSUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo_v2, nvmlDevice_t handle, unsigned link, nvmlPciInfo_t *pci)
UNSUPPORTED(nvmlDeviceGetGpuFabricInfoV, nvmlDevice_t handle, nvmlGpuFabricInfoV_t *fabric)
