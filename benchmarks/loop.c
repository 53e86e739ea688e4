/* The yardstick: a float all-reduce in C, timed by the method in docs/benchmark.md.
 *
 *   loop CAPACITY_BYTES ITERATIONS SIZE_BYTES...   prints "size out_of_place_us in_place_us"
 *
 * With -DWITH_NCCL it runs NCCL, on one GPU per local rank. It declares the few CUDA and NCCL
 * calls itself, so that it builds without a toolkit. LOOP_GRAPH_LAUNCHES=N is gpucheck's -G N.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define CHECK(call) do { if (call) { fprintf(stderr, "failed: %s\n", #call); exit(1); } } while (0)

static int rank, ranks;

#ifdef WITH_NCCL
typedef struct { char bytes[128]; } UniqueId;
int cuInit(unsigned), cuDeviceGet(int *, int), cuDevicePrimaryCtxRetain(void **, int);
int cuCtxSetCurrent(void *), cuCtxSynchronize(void), cuMemAlloc_v2(void **, size_t);
int cuMemsetD8_v2(void *, unsigned char, size_t), cuStreamCreate(void **, unsigned), cuStreamQuery(void *);
int cuStreamBeginCapture_v2(void *, int), cuStreamEndCapture(void *, void **);
int cuGraphInstantiateWithFlags(void **, void *, unsigned long long), cuGraphLaunch(void *, void *);
int ncclGetUniqueId(UniqueId *), ncclCommInitRank(void **, int, UniqueId, int);
int ncclAllReduce(const void *, void *, size_t, int, int, void *, void *);
int ncclCommGetAsyncError(void *, int *);
enum { NON_BLOCKING = 1, RELAXED = 2, NOT_READY = 600, NCCL_FLOAT = 7, NCCL_SUM = 0 };
static void *comm, *stream;

static void start(void) {
    int device;
    void *context;
    UniqueId id;
    CHECK(cuInit(0) || cuDeviceGet(&device, atoi(getenv("OMPI_COMM_WORLD_LOCAL_RANK"))));
    CHECK(cuDevicePrimaryCtxRetain(&context, device) || cuCtxSetCurrent(context));
    CHECK(cuStreamCreate(&stream, NON_BLOCKING) || (rank == 0 && ncclGetUniqueId(&id)));
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    CHECK(ncclCommInitRank(&comm, ranks, id, rank));
}
static char *allocate(size_t bytes) {
    void *memory;
    CHECK(cuMemAlloc_v2(&memory, bytes) || cuMemsetD8_v2(memory, 0, bytes) || cuCtxSynchronize());
    return memory;
}
static void launch(char *send, char *receive, size_t count) {
    CHECK(ncclAllReduce(send, receive, count, NCCL_FLOAT, NCCL_SUM, comm, stream));
}
static void *graph;
static void begin_capture(void) { CHECK(cuStreamBeginCapture_v2(stream, RELAXED)); }
static void end_capture(void) {
    void *captured;
    CHECK(cuStreamEndCapture(stream, &captured) || cuGraphInstantiateWithFlags(&graph, captured, 0));
}
static void replay(void) { CHECK(cuGraphLaunch(graph, stream)); }
static void finish(void) {
    int status, error;
    while ((status = cuStreamQuery(stream)) == NOT_READY) CHECK(ncclCommGetAsyncError(comm, &error) || error);
    CHECK(status);
}
/* With no kernel of its own, it only disturbs the caches as a check would. */
static void check(char *send, char *receive, size_t count) {
    CHECK(cuMemsetD8_v2(receive, 255, 4 * count) || cuMemsetD8_v2(send, 0, 4 * count) || cuCtxSynchronize());
    launch(send, receive, count);
    finish();
}
#else
#include <sys/mman.h>

static void start(void) {}
static char *allocate(size_t bytes) {
    char *memory = aligned_alloc(4096, (bytes + 4095) / 4096 * 4096);
    if (getenv("LOOP_HUGE_PAGES")) madvise(memory, bytes, MADV_HUGEPAGE); /* as NumPy does */
    return memset(memory, 0, bytes);
}
static void launch(char *send, char *receive, size_t count) {
    MPI_Allreduce(send == receive ? MPI_IN_PLACE : send, receive, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}
static void begin_capture(void) { CHECK("graphs need NCCL"); }
static void end_capture(void) {}
static void replay(void) {}
static void finish(void) {}
static void check(char *send, char *receive, size_t count) {
    memset(receive, 255, 4 * count);
    for (size_t i = 0; i < count; i++) ((float *)send)[i] = i % 1024 + rank;
    launch(send, receive, count);
    for (size_t i = 0; i < count; i++)
        CHECK(((float *)receive)[i] != i % 1024 * ranks + ranks * (ranks - 1) / 2);
}
#endif

static double now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static void launch_all(char *send, char *receive, size_t size, size_t offsets, int iterations) {
    for (int i = 0; i < iterations; i++)
        launch(send + i % offsets * size, receive + i % offsets * size, size / sizeof(float));
}

static double time_us(char *send, char *receive, size_t size, size_t offsets, int iterations, int replays) {
    if (replays) begin_capture(), launch_all(send, receive, size, offsets, iterations), end_capture();
    MPI_Barrier(MPI_COMM_WORLD);
    double begin = now_us();
    if (!replays) launch_all(send, receive, size, offsets, iterations);
    for (int i = 0; i < replays; i++) replay();
    finish();
    double own = (now_us() - begin) / iterations / (replays ?: 1), total;
    MPI_Allreduce(&own, &total, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    return total / ranks;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    start();
    int replays = atoi(getenv("LOOP_GRAPH_LAUNCHES") ?: "0");
    size_t capacity = atoll(argv[1]);
    char *send = allocate(capacity), *receive = allocate(capacity);
    time_us(send, receive, atoll(argv[3]), 1, 65, 0);
    for (int arg = 3; arg < argc; arg++) {
        size_t size = atoll(argv[arg]);
        double us[2];
        for (int in_place = 0; in_place < 2; in_place++) {
            char *input = in_place ? receive : send;
            time_us(input, receive, size, 1, in_place ? 1 : 2, 0);
            us[in_place] = time_us(input, receive, size, capacity / size, atoi(argv[2]), replays);
            check(input, receive, size / sizeof(float));
        }
        if (rank == 0) printf("%zu %f %f\n", size, us[0], us[1]);
    }
    return MPI_Finalize();
}
