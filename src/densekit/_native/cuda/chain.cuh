// The narrow layers at the top of a network, the loss and their backward pass, as one job.
//
// None of these mixes rows, so a block takes a few rows all the way up and down again, with the
// layers' weights in its shared memory. The weights are the tensor cores' 16-row operand and the
// batch is the 8-column one, which lets a block have as few as 8 rows.
#pragma once
#include "cuda/epilogues.cuh"
#include "cuda/heads.cuh"
#include "cuda/mma.cuh"

namespace dk {

// Starts the copy of a layer's weights and biases into shared memory.
template <class L, class Plan> DK_INLINE void request_parameters(const Frame<Plan> &frame) {
  stage<L::k, L::n, L::Weights::stride>(
      tile_at<typename L::Weights, typename Frame<Plan>::Operand>(),
      frame.template view<typename L::Origin>(), L::n);
  stage<1, L::n, 0>(tile_at<typename L::Biases, float>(), frame.parameters + L::Epilogue::biases,
                    0);
}

template <class Plan, class C> struct Chain {
  using Precision = typename Plan::Precision;
  using T = typename Precision::Operand;

  template <class Copy> static DK_INLINE void request_rows(const Frame<Plan> &frame, int row0) {
    using From = typename Copy::Origin;
    stage<C::rows, From::ld, Copy::To::stride>(tile_at<typename Copy::To, T>(),
                                               frame.template view<From>(row0), From::ld);
  }

  // Multiplies the rows in `Link::Rows` by the weights, and calls f(row, column, sums) for each
  // quad.
  template <class Link, bool transposed, class F> static DK_INLINE void multiply(F f) {
    constexpr int units = Link::n / 16 * Link::parts, stride = Link::n + 4;
    constexpr int k_stride = Link::parts * Precision::depth;
    const SharedOperand<Precision, transposed, Link::Weights::stride, false> weights{
        tile_at<typename Link::Weights, T>()};
    const SharedOperand<Precision, true, Link::Rows::stride, Link::rounded> in{
        tile_at<typename Link::Rows, T>()};
    float *sums = reinterpret_cast<float *>(shared_memory() + C::sums);
#pragma unroll 4
    for (int first = 0; first < units; first += warps)
      if (const int unit = first + warp(); units % warps == 0 || unit < units) {
        const int part = unit % Link::parts, n0 = unit / Link::parts * 16;
        WarpTile<Precision, 16, C::rows> product;
#pragma unroll 16
        for (int k0 = 0; k0 < Link::k; k0 += k_stride)
          if (const int k = k0 + part * Precision::depth; Link::k % k_stride == 0 || k < Link::k)
            product.add(weights, n0, in, 0, k);
        product.each_pair([&](int column, int row, float upper, float lower) {
          float *p = sums + (part * C::rows + row) * stride + n0 + column;
          p[0] = upper;
          p[stride] = lower;
        });
      }
    __syncthreads();
    constexpr u32 per_row = Link::n / 4, quads = C::rows * per_row;
#pragma unroll 4
    for (u32 first = 0; first < quads; first += threads)
      if (const u32 quad = first + threadIdx.x; quads % threads == 0 || quad < quads) {
        const int row = quad / per_row, column = quad % per_row * 4;
        Quad<float> sum = load(sums + row * stride + column);
#pragma unroll
        for (int part = 1; part < Link::parts; part++)
          sum += load(sums + (part * C::rows + row) * stride + column);
        f(row, column, sum);
      }
  }

  template <class Link> static DK_INLINE void forward(const Frame<Plan> &frame, int row0) {
    using Out = typename Frame<Plan>::template Element<typename Link::Epilogue::Out>;
    const EpilogueOf<Plan, Link> epilogue(frame);
    await_copies<Link::links_after>();
    __syncthreads();
    multiply<Link, false>([&](int row, int column, Quad<float> sum) {
      const Quad<float> biases = load(tile_at<typename Link::Biases, float>() + column);
      const auto result = epilogue.apply(row0 + row, column, sum, biases);
      store(tile_at<typename Link::Out, Out>(row) + column, result.out);
      if constexpr (Link::keeps_slope)
        store(tile_at<typename Link::Slope, T>(row) + column, result.slope);
    });
  }

  template <class Link> static DK_INLINE void backward(const Frame<Plan> &frame, int row0) {
    const EpilogueOf<Plan, Link> epilogue(frame);
    __syncthreads();
    multiply<Link, true>([&](int row, int column, Quad<float> sum) {
      // The delta takes its gate's place, which nothing reads again.
      T *gate = tile_at<typename Link::Gates, T>(row) + column;
      store(gate, epilogue.apply(row0 + row, column, sum, load(gate)));
    });
  }

  template <class... Copies, class... Ups, class... Downs>
  static DK_INLINE void run(const Frame<Plan> &frame, int row0, List<Copies...>, List<Ups...>,
                            List<Downs...>) {
    ((Copies::Origin::early ? request_rows<Copies>(frame, row0) : void()), ...);
    ((Ups::Origin::early ? request_parameters<Ups>(frame) : void()), ...);
    HeadOf<Plan, C> heads[C::rows / warps];
#pragma unroll
    for (int i = 0; i < C::rows / warps; i++)
      heads[i] = {frame, row0 + i * warps + warp()};
    await_previous_kernel();
    ((Copies::Origin::early ? void() : request_rows<Copies>(frame, row0)), ...);
    (((Ups::Origin::early ? void() : request_parameters<Ups>(frame)), commit_copies()), ...);

    (forward<Ups>(frame, row0), ...);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < C::rows / warps; i++) {
      const int row = i * warps + warp();
      heads[i].apply(frame, tile_at<typename C::Scores, float>(row),
                     tile_at<typename C::Delta, T>(row));
    }
    (backward<Downs>(frame, row0), ...);
  }

  static DK_INLINE void run(const Frame<Plan> &frame, int block) {
    run(frame, block * C::rows, typename C::Copies{}, typename C::Ups{}, typename C::Downs{});
  }
};

} // namespace dk
