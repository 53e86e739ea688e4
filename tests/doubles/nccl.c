/* A double of libnccl.so.2 that moves host memory between processes through a shared file.
 *
 * NCCL_DOUBLE_FAULT=KIND@WHO injects a fault. WHO is a rank of a job, or, for a one-rank
 * communicator, its CUDA_VISIBLE_DEVICES. KIND is corrupt, skip, stall, error, status8 or init.
 * HOSTNAME.nccl holds the version code.
 */
#include "host_file.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/random.h>

enum { SLOT_BYTES = 1 << 20, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, TIMEOUT = 8 };
enum { FLOAT32 = 7, SUM = 0 };

typedef struct { char text[128]; } UniqueId;
typedef struct { atomic_long arrivals; _Alignas(64) char slots[][SLOT_BYTES]; } Shared;
typedef struct { int rank, size; long barriers; Shared *shared; } Comm;

static int faulty(const Comm *comm, const char *kind) {
    char wanted[256];
    if (comm->size == 1) snprintf(wanted, sizeof wanted, "%s@%s", kind, getenv("CUDA_VISIBLE_DEVICES"));
    else snprintf(wanted, sizeof wanted, "%s@rank%d", kind, comm->rank);
    return strcmp(getenv("NCCL_DOUBLE_FAULT") ?: "", wanted) == 0;
}

static void barrier(Comm *comm) {
    long everyone = ++comm->barriers * comm->size;
    for (comm->shared->arrivals++; comm->shared->arrivals < everyone;) usleep(20);
}

int ncclGetVersion(int *version) {
    FILE *file = open_host_file("nccl");
    *version = 23207;
    if (file && (fscanf(file, "%d", version) != 1 || fclose(file))) abort();
    return 0;
}
const char *ncclGetErrorString(int status) { return "unhandled system error"; }
const char *ncclGetLastError(Comm *comm) { return "the double was told to fail"; }

int ncclGetUniqueId(UniqueId *id) {
    unsigned long long random;
    if (getrandom(&random, sizeof random, 0) < 0) return SYSTEM_ERROR;
    memset(id, 0, sizeof *id);
    snprintf(id->text, sizeof id->text, "%llx", random);
    return 0;
}

int ncclCommInitRankConfig(Comm **created, int size, UniqueId id, int rank, void *config) {
    Comm own = {rank, size};
    if (faulty(&own, "init")) return SYSTEM_ERROR;
    char path[4096];
    beside_library(path, sizeof path, id.text, "comm");
    size_t bytes = sizeof(Shared) + (size_t)size * SLOT_BYTES;
    int file = open(path, O_RDWR | O_CREAT, 0600);
    if (file < 0 || ftruncate(file, bytes)) return SYSTEM_ERROR;
    own.shared = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    barrier(*created = memcpy(malloc(sizeof own), &own, sizeof own));
    unlink(path);
    return 0;
}

/* The sum of the inputs of ranks first..last. */
static int combine(Comm *comm, const float *send, float *receive, size_t count, int first, int last) {
    if (faulty(comm, "stall")) hang();
    if (faulty(comm, "error")) return SYSTEM_ERROR;
    if (faulty(comm, "status8")) return TIMEOUT;
    size_t written = count - (count > 1024 && faulty(comm, "skip"));
    for (size_t done = 0; done < count; done += SLOT_BYTES / sizeof(float)) {
        size_t part = count - done < SLOT_BYTES / sizeof(float) ? count - done : SLOT_BYTES / sizeof(float);
        memcpy(comm->shared->slots[comm->rank], send + done, part * sizeof(float));
        barrier(comm);
        for (size_t i = 0; i < part && done + i < written; i++) {
            float sum = 0;
            for (int rank = first; rank <= last; rank++) sum += ((float *)comm->shared->slots[rank])[i];
            receive[done + i] = sum;
        }
        barrier(comm);
    }
    if (count > 1024 && faulty(comm, "corrupt")) ((char *)receive)[count / 2 * sizeof(float)] ^= 1;
    return 0;
}

int ncclAllReduce(const void *send, void *receive, size_t count, int type, int op, Comm *comm, void *stream) {
    if (type != FLOAT32 || op != SUM) return INVALID_ARGUMENT;
    return combine(comm, send, receive, count, 0, comm->size - 1);
}
int ncclBroadcast(const void *send, void *receive, size_t count, int type, int root, Comm *comm, void *stream) {
    return type == FLOAT32 ? combine(comm, send, receive, count, root, root) : INVALID_ARGUMENT;
}
int ncclCommGetAsyncError(Comm *comm, int *status) { return *status = 0; }
int ncclCommDestroy(Comm *comm) { return 0; }
int ncclCommAbort(Comm *comm) { return 0; }

/* CuPy links against these; gpucheck does not call them. */
#define UNUSED(name) int name(void) { abort(); }
UNUSED(ncclAllGather) UNUSED(ncclBcast) UNUSED(ncclCommCount) UNUSED(ncclCommCuDevice)
UNUSED(ncclCommInitAll) UNUSED(ncclCommInitRank) UNUSED(ncclCommSplit) UNUSED(ncclCommUserRank)
UNUSED(ncclGroupEnd) UNUSED(ncclGroupStart) UNUSED(ncclRecv) UNUSED(ncclReduce)
UNUSED(ncclReduceScatter) UNUSED(ncclSend)
