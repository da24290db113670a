// The products of a packed layer. Included inside an instruction set's namespace, after steps.h, kFloatRows,
// kByteRows and add_byte_products().
//
// A *tile* is a few rows by one panel, and its sums stay in registers. For each word of depth, it loads one step of
// the panel, and one word of each row.

// Tiles of float32.
struct FloatTiles {
  using Sums = Vec;
  static constexpr int kMostRows = kFloatRows;
  static constexpr int kFirstWord = 0;

  static Vec add_products(Vec sums, const float* input, const float* weights) { return sums + *input * vec(weights); }

  // `header` is these outputs' place in the panel's first row.
  static Vec outputs(Vec sums, const float* /*row*/, const float* header) {
    return sums + vec(header + kBiasRow * kStep);
  }
};

// Tiles of unsigned bytes by signed ones.
struct ByteTiles {
  using Sums = Ints;
  static constexpr int kMostRows = kByteRows;
  static constexpr int kFirstWord = kFirstByteWord;

  static Ints add_products(Ints sums, const float* input, const float* weights) {
    return add_byte_products(sums, Ints{} + load_unaligned<int32_t>(input), load_unaligned<Ints>(weights));
  }

  static Vec outputs(Ints sums, const float* row, const float* header) {
    const Vec above_low = __builtin_convertvector(sums, Vec) * row[kStepWord];
    const Vec unscaled = above_low + row[kLowWord] * vec(header + kSumRow * kStep);
    const Vec exact = vec(header + kBiasRow * kStep) + row[kShareWord] * vec(header + kMeanRow * kStep);
    return unscaled * vec(header + kScaleRow * kStep) + exact;
  }
};

// Weights to ask for while a tile is summed: the address moves on by `pace` bytes for each word of depth.
struct Ahead {
  uintptr_t address;
  int64_t pace;
};

[[gnu::always_inline]] inline void finish_outputs(Vec outputs, Finish finish, float* to) {
  if (finish == Finish::relu) outputs = max(Vec{}, outputs);
  if (finish == Finish::add) outputs += vec(to);
  put(to, outputs);
}

// A block of exactly kRows rows, one tile after another.
template <class Tiles, int kRows>
[[gnu::noinline]] void multiply_tiles(const Block& given, Ahead ahead) {
  const Block block = given;  // a copy, which no store can alias
  const float* panel = block.panels;
  for (int64_t column = 0; column < block.panel_count * kStep; column += kStep) {
    typename Tiles::Sums first[kRows];
    typename Tiles::Sums second[kRows];
    MNMT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      first[r] = second[r] = typename Tiles::Sums{};
      prefetch_step(block.out[r], column);
    }

    const float* weights = panel + kFirstWeightRow * kStep;
    const float* inputs = block.in.data + Tiles::kFirstWord;
    MNMT_PRAGMA(GCC unroll 2)
    for (int64_t word = 0; word < block.depth; ++word) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead.address), /*for reading*/ 0, /*into L2*/ 2);
      ahead.address += ahead.pace;
      MNMT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        first[r] = Tiles::add_products(first[r], inputs + r * block.in.stride, weights);
        second[r] = Tiles::add_products(second[r], inputs + r * block.in.stride, weights + kLanes);
      }
      weights += kStep;
      ++inputs;
    }

    MNMT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float* out = block.out[r] + column;
      finish_outputs(Tiles::outputs(first[r], block.in[r], panel), block.finish, out);
      finish_outputs(Tiles::outputs(second[r], block.in[r], panel + kLanes), block.finish, out + kLanes);
    }
    panel = weights;
  }
}

// Chooses the tile that has as many rows as the block.
template <class Tiles, int kRows = Tiles::kMostRows>
inline void multiply_few_rows(const Block& block, Ahead ahead) {
  if (block.in.count == kRows) return multiply_tiles<Tiles, kRows>(block, ahead);
  if constexpr (kRows > 1) multiply_few_rows<Tiles, kRows - 1>(block, ahead);
}

// Takes all the rows through one *stretch* of panels, which stays in the L2 cache, and meanwhile fetches the next. So
// the weights come from memory once, and at an even pace.
template <class Tiles>
void multiply_block(const Block& block) {
  constexpr int64_t kStretchWords = 16'384;
  const int64_t panel_size = (kFirstWeightRow + block.depth) * kStep;
  const int64_t stretch = divide_up(kStretchWords, panel_size);
  const int64_t bands = divide_up(block.in.count, Tiles::kMostRows);
  const int64_t pace = divide_up(kStep * sizeof(float), bands);

  for (int64_t first = 0; first < block.panel_count; first += stretch) {
    Block band = block;
    band.panels = block.panels + first * panel_size;
    band.panel_count = first + stretch <= block.panel_count ? stretch : block.panel_count - first;
    Ahead ahead = {uintptr_t(band.panels + band.panel_count * panel_size), pace};
    for (int64_t number = 0; number < bands; ++number) {
      const Part rows = equal_part(block.in.count, number, bands);
      band.in = block.in.part(rows);
      band.out = block.out.part(rows).from_column(first * kStep);
      multiply_few_rows<Tiles>(band, ahead);
      ahead.address += pace * band.panel_count * block.depth;
    }
  }
}

inline void quantize(const float* __restrict row, int64_t width, float* __restrict out) {
  Vec highest = splat(row[0]);
  Vec minus_lowest = -highest;
  Vec zero_if_finite = {};
  for (int64_t column = 0; column < width; column += kStep) {
    const Pair v = load_step(row, column, width, row[0]);
    highest = max(highest, max(v.first, v.second));
    minus_lowest = max(minus_lowest, max(-v.first, -v.second));
    zero_if_finite += 0.0f * (v.first + v.second);
  }
  const float low = -lane_max(minus_lowest);
  const float range = lane_max(highest) - low;
  out[kLowWord] = low + lane_sum(zero_if_finite);
  out[kStepWord] = range / 255;
  out[kShareWord] = 0;

  constexpr float kRound = 0x1p23f;  // adding it rounds to a whole number, and leaves that in the low bits
  const float steps_in_one = range > 0 ? 255 / range : 0;
  uint8_t* bytes = reinterpret_cast<uint8_t*>(out + kFirstByteWord);
  for (int64_t i = 0; i < width; ++i) {
    const float rounded = (row[i] - low) * steps_in_one + kRound;
    bytes[i] = load_unaligned<uint32_t>(&rounded);
  }
}

LinearLoops linear_loops() { return {kStep, multiply_block<FloatTiles>, multiply_block<ByteTiles>, quantize}; }
