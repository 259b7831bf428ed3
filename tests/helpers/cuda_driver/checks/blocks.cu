// Kernels whose threads work together.

extern "C" __global__ void tiled_product(const float *a, const float *b, float *c, int m, int n, int k) {
    __shared__ float tile_a[16][17], tile_b[16][16];
    int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 16 + y, column = blockIdx.x * 16 + x;
    float sum = 0;
    for (int start = 0; start < k; start += 16) {
        tile_a[y][x] = row < m && start + x < k ? a[row * k + start + x] : 0;
        tile_b[y][x] = start + y < k && column < n ? b[(start + y) * n + column] : 0;
        __syncthreads();
        for (int i = 0; i < 16; i++) sum += tile_a[y][i] * tile_b[i][x];
        __syncthreads();
    }
    if (row < m && column < n) c[row * n + column] = sum;
}

// A block sorts its part, in dynamic shared memory.
extern "C" __global__ void bitonic_sort(int *keys) {
    extern __shared__ int held[];
    unsigned me = threadIdx.x;
    held[me] = keys[blockIdx.x * blockDim.x + me];
    for (unsigned run = 2; run <= blockDim.x; run *= 2)
        for (unsigned gap = run / 2; gap; gap /= 2) {
            __syncthreads();
            unsigned other = me ^ gap;
            if (other > me && (held[me] > held[other]) == !(me & run)) {
                int mine = held[me];
                held[me] = held[other], held[other] = mine;
            }
        }
    __syncthreads();
    keys[blockIdx.x * blockDim.x + me] = held[me];
}

extern "C" __global__ void histogram(const uchar4 *__restrict__ bytes, unsigned *counts, int size) {
    __shared__ unsigned own[256];
    for (int i = threadIdx.x; i < 256; i += blockDim.x) own[i] = 0;
    __syncthreads();
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < size; i += gridDim.x * blockDim.x) {
        uchar4 four = bytes[i];
        atomicAdd(own + four.x, 1), atomicAdd(own + four.y, 1);
        atomicAdd(own + four.z, 1), atomicAdd(own + four.w, 1);
    }
    __syncthreads();
    for (int i = threadIdx.x; i < 256; i += blockDim.x) atomicAdd(counts + i, own[i]);
}

// An array that is indexed at run time lives in local memory, and a table in constant memory.
__constant__ int WEIGHTS[4] = {1, -10, 100, -1000};
extern "C" __global__ void private_tallies(const int4 *picks, int *out) {
    int tallies[40] = {};
    int4 mine = picks[threadIdx.x];
    tallies[mine.x]++, tallies[mine.y]++, tallies[mine.z]++;
    out[threadIdx.x] = tallies[mine.w] + WEIGHTS[mine.x % 4];
}

// Lane n reads element n * stride of global memory, and of shared memory.
template <class T>
__device__ void read_strided(const T *from, T *to, int stride) {
    __shared__ T staged[32 * 32];
    staged[threadIdx.x * stride] = from[threadIdx.x * stride];
    __syncthreads();
    to[threadIdx.x] = staged[(31 - threadIdx.x) * stride];
}
extern "C" __global__ void strided_4(const float *from, float *to, int stride) { read_strided(from, to, stride); }
extern "C" __global__ void strided_16(const float4 *from, float4 *to, int stride) { read_strided(from, to, stride); }
