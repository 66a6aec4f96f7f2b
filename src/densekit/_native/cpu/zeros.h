// Products that skip the zeros of one operand, such as ReLU and dropout leave and images have.
//
// For 64 values of k at a time, a bit mask names the non-zero values in each line of that operand,
// and a wide panel of the other lies in the L1 cache. Each sum takes its terms in the order that
// product.h does, so which of the two runs changes no finite result.
#pragma once
#include "cpu/product.h"

#include <memory>
#include <vector>

namespace dk {

// The share of values that are not zero, judged from a few rows.
template <class T> double density(Rows<T> a, int rows, int width) {
  const int sampled = std::min(rows, 4);
  int count = 0;
  for (int i = 0; i < sampled; i++)
    for (int j = 0; j < width; j++)
      count += a[i][j] != 0;
  return double(count) / sampled / width;
}

// What skipping costs, as a share of the dense product, when each value kept is multiplied by a row
// of `width` and each panel serves `lines`. A multiplication now needs a load of its own, and fewer
// than eight packs cannot hide its latency.
template <class T> double cost_of_skipping(double density, int lines, int width) {
  const double packs = ceil_div(width, Pack<T>::lanes);
  return (1.25 * density + 0.12) * std::max(1.0, 8 / packs) + 6.0 / lines;
}

// One thread's working memory, and the products themselves.
template <class T> class ZeroSkipper {
  using P = Pack<T>;
  static constexpr int lanes = P::lanes, line = 64 / sizeof(T), chunk = 64, band = 256;
  static constexpr int most_packs = simd::bytes == 64 ? 8 : 12, widest = most_packs * lanes;

  struct alignas(64) Memory {
    T panel[chunk * widest];
    T sums[band * widest];
    T tile[lanes * (band + 1)];
  };
  std::unique_ptr<Memory> memory;
  std::vector<u64> masks; // for each chunk of k, one for each line

  // out (+)= the sum, over the set bits k of `mask`, of A's value times row k of the panel.
  template <bool by_columns, int packs>
  static void add_line(u64 mask, Rows<T> a, const T *panel, T *out, bool accumulate) {
    P sums[packs];
    DK_UNROLL
    for (int j = 0; j < packs; j++)
      sums[j] = accumulate ? P::load(out + j * lanes) : P(0);
    for (; mask; mask &= mask - 1) {
      const u64 k = __builtin_ctzll(mask);
      const P left(by_columns ? a[k][0] : a[0][k]);
      const T *right = panel + k * packs * lanes;
      asm("" : "+r"(right)); // or the compiler indexes every load, which Intel's cores split in two
      DK_UNROLL
      for (int j = 0; j < packs; j++)
        sums[j] = sums[j] + left * P::load(right + j * lanes);
    }
    DK_UNROLL
    for (int j = 0; j < packs; j++)
      sums[j].store(out + j * lanes);
  }

  template <bool by_columns, int... i>
  static auto line_kernel(int packs, std::integer_sequence<int, i...>) {
    static constexpr std::array table{&add_line<by_columns, i + 1>...};
    return table[packs - 1];
  }
  template <bool by_columns> static auto line_kernel(int packs) {
    return line_kernel<by_columns>(packs, std::make_integer_sequence<int, most_packs>());
  }

  static void copy_panel(T *__restrict to, Rows<T> b, int depth, int columns) {
    const int whole = columns / lanes;
    for (int k = 0; k < depth; k++) {
      const T *from = b[k];
      for (int j = 0; j < most_packs; j++) // a fixed count, so that it is unrolled
        if (j < whole)
          P::load(from + j * lanes).store(to + j * lanes);
      to += whole * lanes;
      if (columns % lanes) {
        P::load(from + whole * lanes, columns % lanes).store(to);
        to += lanes;
      }
    }
  }

  void prepare(int lines, int chunks) {
    if (!memory)
      memory.reset(new Memory);
    masks.assign(i64(chunks) * lines, 0);
  }

  void mask_rows(Rows<T> a, int lines, int depth) {
    prepare(lines, ceil_div(depth, chunk));
    for (int i = 0; i < lines; i++)
      for (int top = 0; top < depth; top += chunk) {
        u64 bits = 0;
        for (int k = 0; k < chunk; k += lanes) // a fixed count, so that it is unrolled
          if (top + k < depth)
            bits |= u64(P::load(a[i] + top + k, depth - top - k).non_zero_bits()) << k;
        masks[i64(top / chunk) * lines + i] = bits;
      }
  }

  void mask_columns(Rows<T> a, int lines, int depth, int steps) {
    using Mask = typename P::Mask;
    prepare(lines, ceil_div(depth, steps));
    for (int top = 0; top < depth; top += steps)
      each_piece(std::min(steps, depth - top), 31, [&](int first, int count) {
        for (int j = 0; j < lines; j += lanes) {
          Mask bits{};
          for (int k = 0; k < count; k++)
            bits |= Mask(P::load(a[top + first + k] + j, lines - j).v != 0) & (1 << k);
          for (int i = 0; i < std::min(lanes, lines - j); i++)
            masks[i64(top / steps) * lines + j + i] |= u64(bits[i]) << first;
        }
      });
  }

  // Calls use(piece) with each piece of a.T @ b in `sums`. ahead(piece, turns) gives a prefetcher
  // for what that will need.
  template <class Ahead, class Use>
  void transposed_product(Rows<T> a, int lines, Rows<T> b, int width, int depth, Ahead ahead,
                          Use use) {
    const int chunks = ceil_div(depth, chunk), steps = ceil_div(depth, chunks);
    mask_columns(a, lines, depth, steps);
    each_panel<T, most_packs>({0, 0, lines, width}, [&](Block panel, int packs) {
      const auto kernel = line_kernel<true>(packs);
      each_piece(ceil_div(lines, lanes), band / lanes, [&](int first_pack, int count) {
        const int first = first_pack * lanes;
        const Block piece{first, panel.column, std::min(count * lanes, lines - first),
                          panel.columns};
        Prefetcher prefetcher = ahead(piece, chunks * piece.rows);
        for (int top = 0; top < depth; top += steps) {
          copy_panel(memory->panel, b.from(top, panel.column), std::min(steps, depth - top),
                     panel.columns);
          const u64 *mask = &masks[i64(top / steps) * lines + first];
          for (int i = 0; i < piece.rows; i++) {
            prefetcher.advance();
            // The next panel: further down these columns, or at the top of the next ones.
            const int next = top + steps < depth ? top + steps + i : i;
            if (i < steps && next < depth)
              for (int j = 0; j < panel.columns + line - 1; j += line)
                simd::prefetch(b[next] + panel.column + (next == i ? panel.columns : 0) + j);
            kernel(mask[i], a.from(top, first + i), memory->panel, memory->sums + i * widest,
                   top > 0);
          }
        }
        use(piece);
      });
    });
  }

public:
  // `multiply_by_weights`, skipping the zeros of `a`.
  template <class Finish>
  void multiply_by_weights(Block block, int depth, Rows<T> a, Matrix<T> weights, bool transposed,
                           Matrix<T> out, const Finish &finish) {
    a = a.from(block.row, 0);
    mask_rows(a, block.rows, depth);
    each_panel<T, most_packs>(block, [&](Block panel, int packs) {
      const auto kernel = line_kernel<false>(packs);
      for (int top = 0; top < depth; top += chunk) {
        const Matrix<T> b =
            transposed ? weights.from(panel.column, top) : weights.from(top, panel.column);
        pack_panel({memory->panel, packs * lanes}, b, std::min(chunk, depth - top), panel.columns,
                   transposed);
        const u64 *mask = &masks[i64(top / chunk) * block.rows];
        const int steps = std::clamp(depth - top - chunk, 0, chunk), item = sizeof(T);
        Prefetcher prefetcher{
            {reinterpret_cast<const char *>(transposed ? b.at(0, chunk) : b.at(chunk))},
            steps > 0,
            transposed ? panel.columns : steps,
            (transposed ? steps : panel.columns) * item,
            block.rows,
            b.ld * item};
        for (int i = 0; i < block.rows; i++) {
          for (int j = 0; j < chunk; j += line)
            simd::prefetch(a[std::min(i + 2, block.rows - 1)] + top + j);
          prefetcher.advance();
          kernel(mask[i], a.from(i, top), memory->panel, out.at(block.row + i, panel.column),
                 top > 0);
        }
      }
      finish(panel);
    });
  }

  // `multiply_for_gradient`, skipping the zeros of `x`.
  template <class Use>
  void gradient_over_x(Block block, int depth, Rows<T> x, Rows<T> delta, Use &use) {
    const auto place = [&](Block piece) {
      return Block{block.row + piece.row, block.column + piece.column, piece.rows, piece.columns};
    };
    transposed_product(
        x.from(0, block.row), block.rows, delta.from(0, block.column), block.columns, depth,
        [&](Block piece, int turns) { return use.prefetcher(place(piece), turns); },
        [&](Block piece) { use.apply(place(piece), {memory->sums, widest}); });
  }

  // The same, skipping the zeros of `delta`. That gives the gradient's transpose.
  template <class Use>
  void gradient_over_delta(Block block, int depth, Rows<T> x, Rows<T> delta, Use &use) {
    const auto place = [&](Block piece) {
      return Block{block.row + piece.column, block.column + piece.row, piece.columns, piece.rows};
    };
    transposed_product(
        delta.from(0, block.column), block.columns, x.from(0, block.row), block.rows, depth,
        [&](Block piece, int turns) { return use.prefetcher(place(piece), turns); },
        [&](Block piece) {
          // With no gaps between its rows, a tile as wide as the weights is updated in one sweep.
          const Matrix<T> tile{memory->tile, piece.rows};
          for (int j = 0; j < piece.columns; j += lanes) {
            const int rows = std::min(lanes, piece.columns - j);
            pack_panel(tile, {memory->sums + j, widest}, rows, piece.rows, true);
            use.apply(place({piece.row, piece.column + j, piece.rows, rows}), tile);
          }
        });
  }
};

} // namespace dk
