// A narrow network's whole pass over a tall batch, as one job. No activation leaves the chip.
//
// A block takes chunks of the batch in turn. Each warp takes its own rows up the network and down
// again, and holds a tile of each layer's gradient over all the block's rows. The next kernel adds
// up the blocks' gradients, in a fixed order.
#pragma once
#include "cuda/epilogues.cuh"
#include "cuda/heads.cuh"
#include "cuda/mma.cuh"

namespace dk {

template <class Plan, class C, class L> struct TallLayer {
  using Precision = typename Plan::Precision;
  using T = typename Precision::Operand;
  static constexpr int across = L::n / L::tile_n, tiles = L::k / L::tile_m * across;
  static constexpr int bias_tiles = ceil_div(L::n, 8 * warps);

  WarpTile<Precision, L::tile_m, L::tile_n> weight_sums;
  WarpTile<Precision, 16, 8> bias_sums[bias_tiles]; // each of whose rows has them

  template <class Tile, bool k_major, bool rounded = true> static DK_INLINE auto operand() {
    return SharedOperand<Precision, k_major, Tile::stride, rounded>{tile_at<Tile, T>()};
  }

  static DK_INLINE void request(const Frame<Plan> &frame) {
    stage<L::k, L::n, L::Weights::stride>(tile_at<typename L::Weights, T>(),
                                          frame.template view<typename L::Origin>(), L::n);
    stage<1, L::n, 0>(tile_at<typename L::Biases, float>(), frame.parameters + L::Epilogue::biases,
                      0);
  }

  // Multiplies the warp's rows by the weights, and calls keep(row, column, make(row, column, sums))
  // for each quad. No load can pass a store, so all are made before any is kept.
  template <class Rows, bool transposed, class Make, class Keep>
  static DK_INLINE void multiply(Make make, Keep keep) {
    constexpr int n = transposed ? L::k : L::n, k = transposed ? L::n : L::k;
    constexpr int span = transposed ? L::down_span : L::up_span;
    const int top = warp() * C::warp_rows;
#pragma unroll 1
    for (int first = 0; first < n; first += span) {
      WarpTile<Precision, C::warp_rows, span> product;
#pragma unroll 4
      for (int at = 0; at < k; at += Precision::depth)
        product.add(operand<Rows, true>(), top, operand<typename L::Weights, transposed, false>(),
                    first, at);
      decltype(make(0, 0, {})) made[C::warp_rows * span / 128];
      int count = 0;
      product.each_quad([&](int row, int column, const Quad<float> &sum) {
        made[count++] = make(top + row, first + column, sum);
      });
      count = 0;
      product.each_place(
          [&](int, int, int row, int column) { keep(top + row, first + column, made[count++]); });
    }
  }

  static DK_INLINE void forward(const Frame<Plan> &frame, int row0) {
    using Out = typename Frame<Plan>::template Element<typename L::Epilogue::Out>;
    const EpilogueOf<Plan, L> epilogue(frame);
    multiply<typename L::Input, false>(
        [&](int row, int column, const Quad<float> &sum) {
          const Quad<float> biases = load(tile_at<typename L::Biases, float>() + column);
          return epilogue.apply(row0 + row, column, sum, biases);
        },
        [&](int row, int column, const auto &result) {
          store(tile_at<typename L::Out, Out>(row) + column, result.out);
          if constexpr (L::keeps_slope)
            store(tile_at<typename L::Delta, T>(row) + column, result.slope);
        });
    __syncwarp();
  }

  // Adds the gradient of the chunk's first `rows`, and then makes the deltas of the layer below.
  DK_INLINE void backward(const Frame<Plan> &frame, int rows) {
    const auto deltas = operand<typename L::Delta, false>();
    const auto ones = [](u32(&r)[4], int) {
      if constexpr (sizeof(T) == 2)
        r[0] = r[1] = r[2] = r[3] = T::pair(1, 1);
      else
        r[0] = r[1] = r[2] = r[3] = __float_as_uint(1);
    };
    __syncthreads();
#pragma unroll 4
    for (int at = 0; at < rows; at += Precision::depth) {
      if (tiles == warps || warp() < tiles)
        weight_sums.add(operand<typename L::Input, false>(), warp() / across * L::tile_m, deltas,
                        warp() % across * L::tile_n, at);
#pragma unroll
      for (int i = 0; i < bias_tiles; i++)
        bias_sums[i].add(ones, deltas, smaller(8 * (i * warps + warp()), L::n - 8), at);
    }
    __syncthreads();
    if constexpr (L::has_down) {
      const EpilogueOf<Plan, typename L::Down> epilogue(frame);
      const auto gate = [](int row, int column) {
        return tile_at<typename L::Down::Gates, T>(row) + column;
      };
      multiply<typename L::Delta, true>(
          [&](int row, int column, const Quad<float> &sum) {
            return epilogue.apply(row, column, sum, load(gate(row, column)));
          },
          [&](int row, int column, const Quad<float> &delta) { store(gate(row, column), delta); });
    }
  }

  DK_INLINE void hand_over(const Frame<Plan> &frame, int block) const {
    float *weights = frame.template view<typename L::WeightParts>(block);
    weights += warp() / across * L::tile_m * L::n + warp() % across * L::tile_n;
    if (tiles == warps || warp() < tiles)
      weight_sums.each_quad([&](int row, int column, const Quad<float> &sum) {
        store(weights + row * L::n + column, sum);
      });
#pragma unroll
    for (int i = 0; i < bias_tiles; i++)
      bias_sums[i].each_quad([&](int row, int column, const Quad<float> &sum) {
        if (column += 8 *(i * warps + warp()); row == 0 && column < L::n)
          store(frame.template view<typename L::BiasParts>(block, column), sum);
      });
  }
};

template <class Plan, class C, class Layers = typename C::Layers> struct TallPass;

template <class Plan, class C, class... Layers>
struct TallPass<Plan, C, List<Layers...>> : TallLayer<Plan, C, Layers>... {
  using T = typename Plan::Precision::Operand;
  static constexpr int chunk = warps * C::warp_rows;

  template <class L, class... Above> DK_INLINE void backward(const Frame<Plan> &frame, int rows) {
    if constexpr (sizeof...(Above) > 0)
      backward<Above...>(frame, rows);
    TallLayer<Plan, C, L>::backward(frame, rows);
  }

  DK_INLINE void run(const Frame<Plan> &frame, int block) {
    using From = typename C::Input::Origin;
    const int own_row = threadIdx.x / C::Head::lanes;
    float loss = 0;
    HeadOf<Plan, C> head(frame, block * chunk + own_row);
    await_previous_kernel();
    (TallLayer<Plan, C, Layers>::request(frame), ...);
#pragma unroll 1
    for (int row0 = block * chunk; row0 < Plan::rows; row0 += C::blocks * chunk) {
      const int rows = Plan::rows % chunk ? smaller(Plan::rows - row0, chunk) : chunk;
      stage<chunk, From::ld, C::Input::To::stride>(tile_at<typename C::Input::To, T>(),
                                                   frame.template view<From>(row0), From::ld, rows);
      commit_copies();
      await_copies<0>();
      __syncthreads();
      (TallLayer<Plan, C, Layers>::forward(frame, row0), ...);
      loss += head.take(frame, tile_at<typename C::Scores, float>(own_row),
                        tile_at<typename C::Delta, T>(own_row));
      head = {frame, row0 + C::blocks * chunk + own_row};
      backward<Layers...>(frame, rows);
    }
    (TallLayer<Plan, C, Layers>::hand_over(frame, block), ...);
    loss = warp_sum(loss);
    if (lane() == 0)
      frame.row_losses()[block * warps + warp()] = loss;
  }
};

template <class Plan, class C> struct Tall {
  static DK_INLINE void run(const Frame<Plan> &frame, int block) {
    TallPass<Plan, C>().run(frame, block);
  }
};

} // namespace dk
