/* Init, shutdown, versions and error strings. */
#include "standin.h"

static nvmlReturn_t initialize(const char *function, unsigned flags) {
    LOCK_UNTIL_RETURN;
    TRY(enter_init(function));
    REQUIRE(!(flags & ~(NVML_INIT_FLAG_NO_GPUS | NVML_INIT_FLAG_NO_ATTACH | NVML_INIT_FLAG_FORCE_INIT)));
    init_count++;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlInit(void) { return initialize(__func__, 0); }

nvmlReturn_t nvmlInit_v2(void) { return initialize(__func__, 0); }

nvmlReturn_t nvmlInitWithFlags(unsigned flags) { return initialize(__func__, flags); }

nvmlReturn_t nvmlShutdown(void) {
    ENTER_SYSTEM();
    init_count--;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned length) {
    ENTER_SYSTEM();
    return answer_text(scenario.system, "driver_version", version, length);
}

nvmlReturn_t nvmlSystemGetNVMLVersion(char *version, unsigned length) {
    ENTER_SYSTEM();
    return answer_text(scenario.system, "nvml_version", version, length);
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *version) {
    ENTER_SYSTEM();
    return answer_uint(scenario.system, "cuda_version", (unsigned *)version);
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *version) {
    ENTER_SYSTEM();
    return answer_uint(scenario.system, "cuda_version", (unsigned *)version);
}

const char *nvmlErrorString(nvmlReturn_t code) {
    switch (code) {
    case NVML_SUCCESS: return "Success";
    case NVML_ERROR_UNINITIALIZED: return "Uninitialized";
    case NVML_ERROR_INVALID_ARGUMENT: return "Invalid Argument";
    case NVML_ERROR_NOT_SUPPORTED: return "Not Supported";
    case NVML_ERROR_NO_PERMISSION: return "No Permission";
    case NVML_ERROR_NOT_FOUND: return "Not Found";
    case NVML_ERROR_INSUFFICIENT_SIZE: return "Insufficient Size";
    case NVML_ERROR_DRIVER_NOT_LOADED: return "Driver Not Loaded";
    case NVML_ERROR_TIMEOUT: return "Timeout";
    case NVML_ERROR_FUNCTION_NOT_FOUND: return "Function Not Found";
    case NVML_ERROR_GPU_IS_LOST: return "GPU Is Lost";
    case NVML_ERROR_RESET_REQUIRED: return "Reset Required";
    case NVML_ERROR_LIB_RM_VERSION_MISMATCH: return "Library And Driver Version Mismatch";
    case NVML_ERROR_MEMORY: return "Out Of Memory";
    case NVML_ERROR_ARGUMENT_VERSION_MISMATCH: return "Argument Version Mismatch";
    case NVML_ERROR_DEPRECATED: return "Deprecated";
    default: return "Unknown Error";
    }
}
