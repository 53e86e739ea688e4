/* A double of libnvidia-ml.so.1, for the real pynvml to load. */
#include "gpu_table.h"

enum { OK = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, TOO_SMALL = 7, LOST = 15, UNKNOWN = 999 };
enum { HANG_AT_INIT = -1 };
typedef unsigned long long u64;

int nvmlInitWithFlags(unsigned flags) {
    if (init_status == HANG_AT_INIT) hang();
    return init_status;
}
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int status) { return "an error of the double"; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = gpu_count; return OK; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = cuda_version; return OK; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "535.104.05");
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **handle) {
    Gpu *gpu = *handle = &gpus[index];
    if (has(gpu, "hang")) hang();
    if (has(gpu, "crash")) abort();
    if (has(gpu, "forbidden")) return NO_PERMISSION;
    return has(gpu, "lost") ? LOST : has(gpu, "lost-unknown") ? UNKNOWN : OK;
}
int nvmlDeviceGetUUID(Gpu *gpu, char *text, unsigned size) {
    snprintf(text, size, "%s", gpu->uuid);
    return OK;
}
int nvmlDeviceGetName(Gpu *gpu, char *text, unsigned size) {
    snprintf(text, size, "%s", has(gpu, "garbled-name") ? "\xf8\x95\xff" : gpu->name);
    return OK;
}
int nvmlDeviceGetPciInfo_v3(Gpu *gpu, void *info) {
    struct { char legacy[16]; unsigned numbers[5]; char bus_id[32]; } *pci = info;
    strcpy(pci->bus_id, gpu->bus_id);
    return OK;
}
int nvmlDeviceGetCudaComputeCapability(Gpu *gpu, int *major, int *minor) {
    *major = gpu->capability / 10, *minor = gpu->capability % 10;
    return OK;
}
int nvmlDeviceGetMemoryInfo(Gpu *gpu, u64 total_free_used[3]) {
    if (has(gpu, "hang-late")) hang();
    if (has(gpu, "lost-late")) return LOST;
    if (has(gpu, "unsupported")) return NOT_SUPPORTED;
    total_free_used[0] = 12ULL << 30;
    total_free_used[1] = has(gpu, "full") ? 100ULL << 20 : 11ULL << 30;
    total_free_used[2] = total_free_used[0] - total_free_used[1];
    return OK;
}
int nvmlDeviceGetTotalEccErrors(Gpu *gpu, int uncorrected, int aggregate, u64 *count) {
    if (has(gpu, "unsupported")) return NOT_SUPPORTED;
    if (has(gpu, "ecc-unreadable")) return UNKNOWN;
    /* Every card has corrected and long-past errors, which are no fault. */
    *count = !uncorrected || aggregate ? 7 : has(gpu, "ecc") ? 2 : 0;
    return OK;
}
int nvmlDeviceGetMigMode(Gpu *gpu, unsigned *current, unsigned *pending) {
    *current = *pending = has(gpu, "mig");
    return has(gpu, "unsupported") ? NOT_SUPPORTED : OK;
}
int nvmlDeviceGetComputeMode(Gpu *gpu, int *mode) {
    *mode = has(gpu, "prohibited") ? 2 : strncmp(gpu->fault, "exclusive", 9) == 0 ? 3 : 0;
    return OK;
}
int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *gpu, unsigned *count, unsigned *first_pid) {
    *count = has(gpu, "busy") || has(gpu, "exclusive-busy");
    if (*count && !first_pid) return TOO_SMALL;
    if (*count) *first_pid = 4242;
    return OK;
}
int nvmlDeviceGetMaxPcieLinkGeneration(Gpu *gpu, unsigned *generation) { *generation = 3; return OK; }
int nvmlDeviceGetMaxPcieLinkWidth(Gpu *gpu, unsigned *lanes) {
    *lanes = has(gpu, "x8") ? 8 : 16;
    return OK;
}
int nvmlDeviceGetNvLinkState(Gpu *gpu, unsigned link, unsigned *is_active) {
    *is_active = link < 12;
    return has(gpu, "nvswitch") && link < 18 ? OK : NOT_SUPPORTED;
}
int nvmlDeviceGetNvLinkRemotePciInfo_v2(Gpu *gpu, unsigned link, void *info) { return NOT_SUPPORTED; }
