/* GPU performance monitoring. A sample holds the scenario's values; a pair of samples gives those of the newer. */
#include "standin.h"

enum { MIN_INTERVAL_US = 100000 };

static const struct { unsigned id; const char *name; } known[] = {
    {NVML_GPM_METRIC_GRAPHICS_UTIL, "gpm.graphics"},
    {NVML_GPM_METRIC_SM_UTIL, "gpm.sm"},
    {NVML_GPM_METRIC_SM_OCCUPANCY, "gpm.occupancy"},
    {NVML_GPM_METRIC_ANY_TENSOR_UTIL, "gpm.tensor"},
    {NVML_GPM_METRIC_DRAM_BW_UTIL, "gpm.dram"},
    {NVML_GPM_METRIC_PCIE_TX_PER_SEC, "gpm.pcie_tx_mib_s"},
    {NVML_GPM_METRIC_PCIE_RX_PER_SEC, "gpm.pcie_rx_mib_s"},
    {NVML_GPM_METRIC_NVLINK_TOTAL_RX_PER_SEC, "gpm.nvlink_rx_mib_s"},
    {NVML_GPM_METRIC_NVLINK_TOTAL_TX_PER_SEC, "gpm.nvlink_tx_mib_s"},
};

enum { KNOWN_COUNT = sizeof known / sizeof *known };

/* Stored where there is no value, to show up a caller that ignores nvmlReturn. */
static const double JUNK = 77.77;

struct nvmlGpmSample_st {
    nvmlGpmSample_t next;
    u64 taken_us; /* 0 until filled */
    int gpu;
    unsigned instance;
    struct { nvmlReturn_t result; double value; } metrics[KNOWN_COUNT];
};

static nvmlGpmSample_t live_samples;

/* The link that points at a live sample, or NULL. */
static nvmlGpmSample_t *link_to(nvmlGpmSample_t sample) {
    for (nvmlGpmSample_t *link = &live_samples; *link; link = &(*link)->next)
        if (*link == sample) return link;
    return NULL;
}

nvmlReturn_t nvmlGpmQueryDeviceSupport(nvmlDevice_t handle, nvmlGpmSupport_t *support) {
    ENTER_DEVICE(handle);
    REQUIRE(support);
    if (support->version != NVML_GPM_SUPPORT_VERSION) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    support->isSupportedDevice = number(device.gpu, "gpm") && number(device.self, "gpm");
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleAlloc(nvmlGpmSample_t *out) {
    ENTER_SYSTEM();
    REQUIRE(out);
    nvmlGpmSample_t sample = calloc(1, sizeof *sample);
    if (!sample) return NVML_ERROR_MEMORY;
    sample->next = live_samples;
    *out = live_samples = sample;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleFree(nvmlGpmSample_t sample) {
    ENTER_SYSTEM();
    nvmlGpmSample_t *link = link_to(sample);
    REQUIRE(link);
    *link = sample->next;
    free(sample);
    return NVML_SUCCESS;
}

static nvmlReturn_t take_sample(const Device *device, const Section *source, nvmlGpmSample_t sample) {
    REQUIRE(link_to(sample));
    SUPPORTED_IF(number(device->gpu, "gpm") && number(source, "gpm"));
    TRY(number(source, "gpm.sample_error"));
    sample->taken_us = monotonic_us();
    sample->gpu = device->index;
    sample->instance = source == device->gpu ? NO_INSTANCE : number(source, "gpu_instance_id");
    for (int i = 0; i < KNOWN_COUNT; i++) {
        char error_name[32];
        snprintf(error_name, sizeof error_name, "gpm.error.%u", known[i].id);
        const char *value = figure(source, known[i].name);
        sample->metrics[i].result = value ? number(source, error_name) : NVML_ERROR_NOT_SUPPORTED;
        sample->metrics[i].value = sample->metrics[i].result ? JUNK : strtod(value, NULL);
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleGet(nvmlDevice_t handle, nvmlGpmSample_t sample) {
    ENTER_DEVICE(handle);
    return take_sample(&device, device.self, sample);
}

nvmlReturn_t nvmlGpmMigSampleGet(nvmlDevice_t handle, unsigned instance, nvmlGpmSample_t sample) {
    ENTER_DEVICE(handle);
    REQUIRE(device.slot == NONE);
    SUPPORTED_IF(mig_enabled(&device));
    for (int slot = 0; slot < MAX_MIG_SLOTS; slot++) {
        const Section *mig = device.gpu->migs[slot];
        if (mig && number(mig, "gpu_instance_id") == instance) return take_sample(&device, mig, sample);
    }
    return NVML_ERROR_INVALID_ARGUMENT;
}

static void fill_metric(nvmlGpmMetric_t *metric, nvmlGpmSample_t sample) {
    bool exists = metric->metricId > 0 && metric->metricId < NVML_GPM_METRIC_MAX;
    *metric = (nvmlGpmMetric_t){
        .metricId = metric->metricId,
        .nvmlReturn = exists ? NVML_ERROR_NOT_SUPPORTED : NVML_ERROR_INVALID_ARGUMENT,
        .value = JUNK,
    };
    for (int i = 0; i < KNOWN_COUNT; i++) {
        if (known[i].id != metric->metricId) continue;
        metric->nvmlReturn = sample->metrics[i].result;
        metric->value = sample->metrics[i].value;
    }
}

nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *request) {
    LOCK_UNTIL_RETURN;
    bool filled = request && link_to(request->sample2) && request->sample2->taken_us;
    TRY(enter(__func__, filled ? request->sample2->gpu : NONE));
    REQUIRE(request);
    if (request->version != NVML_GPM_METRICS_GET_VERSION) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    REQUIRE(request->numMetrics > 0 && request->numMetrics <= NVML_GPM_METRIC_MAX);
    nvmlGpmSample_t older = request->sample1, newer = request->sample2;
    REQUIRE(link_to(older) && link_to(newer));
    REQUIRE(older->taken_us && newer->taken_us > older->taken_us + MIN_INTERVAL_US);
    REQUIRE(older->gpu == newer->gpu && older->instance == newer->instance);
    for (unsigned i = 0; i < request->numMetrics; i++) fill_metric(&request->metrics[i], newer);
    return NVML_SUCCESS;
}
