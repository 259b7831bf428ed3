// Matrix products in which CUTLASS decides which lane holds and addresses which element.
#include <cutlass/arch/memory_sm80.h>
#include <cutlass/gemm/warp/default_mma_tensor_op.h>
using namespace cutlass;

// Copies a 64 x 64 matrix into one of CUTLASS's swizzled layouts, eight halves at a time.
template <class Layout, bool is_column_major>
__device__ TensorRef<half_t, Layout> stage(half_t *to, const half_t *from) {
    TensorRef<half_t, Layout> staged(to, Layout::packed({64, 64}));
    for (int at = 8 * threadIdx.x; at < 64 * 64; at += 8 * blockDim.x) {
        MatrixCoord place = is_column_major ? MatrixCoord(at % 64, at / 64) : MatrixCoord(at / 64, at % 64);
        arch::cp_async<16, arch::CacheOperation::Global>(&staged.at(place), from + at);
    }
    arch::cp_async_fence();
    return staged;
}

// c = a times b, all 64 x 64, on two warps. `depth` is the instruction's.
template <int depth, class LayoutB, bool is_b_column_major>
__device__ void multiply(const half_t *a, const half_t *b, float *c) {
    using LayoutA = layout::RowMajorTensorOpMultiplicandCrosswise<16, 64>;
    using Warp = typename gemm::warp::DefaultMmaTensorOp<
        gemm::GemmShape<32, 64, 64>, gemm::GemmShape<16, 8, depth>, half_t, LayoutA, half_t, LayoutB,
        float, layout::RowMajor>::Type;
    __shared__ __align__(128) half_t room_a[64 * 64], room_b[64 * 64];
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    typename Warp::IteratorA from_a(stage<LayoutA, false>(room_a, a), lane);
    typename Warp::IteratorB from_b(stage<LayoutB, is_b_column_major>(room_b, b), lane);
    arch::cp_async_wait<0>();
    __syncthreads();

    typename Warp::FragmentA my_a;
    typename Warp::FragmentB my_b;
    typename Warp::FragmentC sums;
    sums.clear();
    from_a.add_tile_offset({warp, 0});
    for (int k = 0; k < 64; k += depth, ++from_a, ++from_b) {
        from_a.load(my_a), from_b.load(my_b);
        Warp()(sums, my_a, my_b, sums);
    }
    typename Warp::IteratorC({c + warp * 32 * 64, 64}, lane).store(sums);
}

#define PRODUCTS(depth)                                                                             \
    extern "C" __global__ void by_columns_##depth(const half_t *a, const half_t *b, float *c) {     \
        multiply<depth, layout::ColumnMajorTensorOpMultiplicandCrosswise<16, 64>, true>(a, b, c);   \
    }                                                                                               \
    extern "C" __global__ void by_rows_##depth(const half_t *a, const half_t *b, float *c) {        \
        multiply<depth, layout::RowMajorTensorOpMultiplicandCongruous<16, 64>, false>(a, b, c);     \
    }
PRODUCTS(8)
PRODUCTS(16)

// The same in other types, with B by columns. The rows of A and the columns of B have 128 bytes.
template <class Element, class Sum, class Instruction, class Operation>
__device__ void multiply_words(const Element *a, const Element *b, Sum *c) {
    constexpr int depth = 128 / sizeof(Element), bits = 8 * sizeof(Element);
    using LayoutA = layout::RowMajorTensorOpMultiplicandCrosswise<bits, depth>;
    using LayoutB = layout::ColumnMajorTensorOpMultiplicandCrosswise<bits, depth>;
    using Warp = typename gemm::warp::DefaultMmaTensorOp<
        gemm::GemmShape<32, 64, depth>, Instruction, Element, LayoutA, Element, LayoutB, Sum,
        layout::RowMajor, Operation>::Type;
    __shared__ __align__(128) int room_a[64 * 32], room_b[64 * 32];
    TensorRef<Element, LayoutA> staged_a((Element *)room_a, LayoutA::packed({64, depth}));
    TensorRef<Element, LayoutB> staged_b((Element *)room_b, LayoutB::packed({depth, 64}));
    for (int at = threadIdx.x; at < 64 * depth; at += blockDim.x)
        staged_a.at({at / depth, at % depth}) = a[at], staged_b.at({at % depth, at / depth}) = b[at];
    __syncthreads();

    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    typename Warp::IteratorA from_a(staged_a, lane);
    typename Warp::IteratorB from_b(staged_b, lane);
    typename Warp::FragmentA my_a;
    typename Warp::FragmentB my_b;
    typename Warp::FragmentC sums;
    sums.clear();
    from_a.add_tile_offset({warp, 0});
    for (int k = 0; k < depth; k += Instruction::kK, ++from_a, ++from_b) {
        from_a.load(my_a), from_b.load(my_b);
        Warp()(sums, my_a, my_b, sums);
    }
    typename Warp::IteratorC({c + warp * 32 * 64, 64}, lane).store(sums);
}

extern "C" __global__ void tf32_8(const tfloat32_t *a, const tfloat32_t *b, float *c) {
    multiply_words<tfloat32_t, float, gemm::GemmShape<16, 8, 8>, arch::OpMultiplyAdd>(a, b, c);
}
extern "C" __global__ void s8_16(const int8_t *a, const int8_t *b, int *c) {
    multiply_words<int8_t, int, gemm::GemmShape<8, 8, 16>, arch::OpMultiplyAddSaturate>(a, b, c);
}
extern "C" __global__ void s8_32(const int8_t *a, const int8_t *b, int *c) {
    multiply_words<int8_t, int, gemm::GemmShape<16, 8, 32>, arch::OpMultiplyAddSaturate>(a, b, c);
}
