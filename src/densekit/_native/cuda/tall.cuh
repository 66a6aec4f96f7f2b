// A narrow network's whole pass over a tall batch, as one job. No activation leaves the chip.
//
// A block takes chunks of the batch in turn. Each warp takes its own rows up the network and down
// again, and holds a tile of each layer's gradient over all the block's rows. The next kernel adds
// up the blocks' gradients, in a fixed order.
#pragma once
#include "cuda/chain.cuh"

namespace dk {

template <class Plan, class C, class L> struct TallLayer {
  using Precision = typename Plan::Precision;
  using T = typename Precision::Operand;
  static constexpr int across = L::n / L::tile_n, tiles = L::k / L::tile_m * across;

  // Below the warp's tile of the weights' gradient are 16 rows that each have the biases'.
  WarpTile<Precision, L::tile_m + 16, L::tile_n> sums;

  static DK_INLINE int tile_row() { return warp() / across * L::tile_m; }
  static DK_INLINE int tile_column() { return warp() % across * L::tile_n; }
  template <class Tile, bool k_major, bool rounded = true> static DK_INLINE auto operand() {
    return SharedOperand<Precision, k_major, Tile::stride, rounded>{tile_at<Tile, T>()};
  }

  // The row that a product takes in this one's place. Rows 8 apart would share their banks.
  static DK_INLINE int turned(int row) { return row ^ (row >> 1 & 4); }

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
        product.add(
            [&](u32(&r)[4], int tile) {
              load_matrices(r, tile_at<Rows, T>(top + 16 * tile + turned(lane() % 16)) + at +
                                   lane() / 16 * Precision::depth / 2);
            },
            operand<typename L::Weights, transposed, false>(), first, at);
      decltype(make(0, 0, {})) made[C::warp_rows * span / 128];
      int count = 0;
      product.each_quad([&](int row, int column, const Quad<float> &sum) {
        made[count++] = make(top + turned(row), first + column, sum);
      });
      count = 0;
      product.each_place([&](int, int, int row, int column) {
        keep(top + turned(row), first + column, made[count++]);
      });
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
    const auto inputs = [](u32(&r)[4], int tile, int at) {
      if (16 * tile < L::tile_m)
        operand<typename L::Input, false>().fragment(r, tile_row() + 16 * tile, at);
      else if constexpr (sizeof(T) == 2)
        r[0] = r[1] = r[2] = r[3] = T::pair(1, 1);
      else
        r[0] = r[1] = r[2] = r[3] = __float_as_uint(1);
    };
    __syncthreads();
    if (tiles == warps || warp() < tiles)
#pragma unroll 8
      for (int at = 0; at < rows; at += Precision::depth)
        sums.add([&](u32(&r)[4], int tile) { inputs(r, tile, at); },
                 operand<typename L::Delta, false>(), tile_column(), at);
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
    if (tiles == warps || warp() < tiles)
      sums.each_quad([&](int row, int column, const Quad<float> &sum) {
        column += tile_column();
        if (row < L::tile_m)
          store(frame.template view<typename L::WeightParts>(block,
                                                             (tile_row() + row) * L::n + column),
                sum);
        else if (row == L::tile_m && tile_row() == 0)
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

  // The next kernel gathers the next step's rows, and would wait long for such short reads.
  static DK_INLINE void prefetch_next(const Frame<Plan> &frame, int row) {
    const Data &data = frame.task().data;
    const int index =
        frame.slot + 1 < frame.count && row < Plan::rows ? frame.later(1).indices()[row] : -1;
    if (index >= 0 && !data.row_starts && data.column_stride == 1)
      data.visit([&](auto *values) {
        for (int column = 0; column < C::width; column += 64 / sizeof(*values))
          prefetch_line(values + index * data.row_stride + column);
      });
  }

  DK_INLINE void run(const Frame<Plan> &frame, int block) {
    using From = typename C::Input::Origin;
    const int own_row = threadIdx.x / C::Head::lanes;
    float loss = 0;
    HeadOf<Plan, C> head(frame, block * chunk + own_row);
    await_previous_kernel();
    (request_parameters<Layers>(frame), ...);
#pragma unroll 1
    for (int row0 = block * chunk; row0 < Plan::rows; row0 += C::blocks * chunk) {
      const int rows = Plan::rows % chunk ? smaller(Plan::rows - row0, chunk) : chunk;
      stage<chunk, From::ld, C::Input::To::stride>(tile_at<typename C::Input::To, T>(),
                                                   frame.template view<From>(row0), From::ld, rows);
      commit_copies();
      prefetch_next(frame, row0 + own_row);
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
