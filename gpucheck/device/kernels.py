"""gpucheck's CUDA kernels. They include no header, so NVRTC alone compiles them."""

SOURCE = r"""
typedef unsigned long long u64;

#define FOR_EACH(i, count) \
    for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < count; \
         i += (u64)gridDim.x * blockDim.x)

#define TILE_KERNELS(T, BYTES) \
    extern "C" __global__ void fill_##BYTES(T* data, u64 count, const T* tile, u64 period) { \
        FOR_EACH(i, count) data[i] = tile[i % period]; \
    } \
    extern "C" __global__ void count_wrong_##BYTES( \
            const T* data, u64 count, const T* tile, u64 period, u64 tolerance, u64* total) { \
        u64 wrong = 0; \
        FOR_EACH(i, count) { \
            u64 got = data[i], expected = tile[i % period]; \
            wrong += (got > expected ? got - expected : expected - got) > tolerance; \
        } \
        if (wrong) atomicAdd(total, wrong); \
    }

TILE_KERNELS(unsigned char, 1)
TILE_KERNELS(unsigned short, 2)
TILE_KERNELS(unsigned int, 4)
TILE_KERNELS(u64, 8)

extern "C" __global__ void square_plus_one(float* data, u64 count) {
    FOR_EACH(i, count) data[i] = data[i] * data[i] + 1.0f;
}
"""
