/* HOSTNAME.gpus: "INIT_STATUS CUDA_VERSION", then "UUID BUS_ID CAPABILITY FAULTS NAME" per GPU. */
#include "host_file.h"

typedef struct {
    char uuid[96], bus_id[32], fault[96], name[96];
    int capability;
} Gpu;

static Gpu gpus[16];
static int gpu_count, init_status = 9 /* driver not loaded */, cuda_version;

__attribute__((constructor)) static void read_table(void) {
    FILE *file = open_host_file("gpus");
    if (!file) return;
    if (fscanf(file, "%d %d", &init_status, &cuda_version) != 2) abort();
    for (Gpu *g = gpus; fscanf(file, "%95s %31s %d %95s %95[^\n]", g->uuid, g->bus_id,
                               &g->capability, g->fault, g->name) == 5; g++)
        gpu_count++;
    fclose(file);
}

static int has(const Gpu *gpu, const char *fault) { return has_word(gpu->fault, fault); }
