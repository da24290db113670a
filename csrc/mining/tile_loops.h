// One tile of the product, held in registers and then compared with its rows' and columns' floors. Included inside an
// instruction set's namespace, after row_loops.h and `at_least`.

// A tile's sums are [kTileRows][kTileVectors] vectors, with a column in each lane.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;
constexpr int kTileColumns = kTileVectors * kLanes;

// Runs the statement after it for each row r and each vector v of the tile. Unrolled, so the sums stay in registers.
#define MNMT_EACH_VECTOR \
  MNMT_UNROLL for (int r = 0; r < kTileRows; ++r) MNMT_UNROLL for (int v = 0; v < kTileVectors; ++v)

// Appends each vector that reaches a floor. All are written and only those are kept, so nothing is mispredicted.
template <class Values>
__attribute__((always_inline)) inline Hit* keep_hits(const Tile& tile, Hit* end, const Values& value_at) {
  const uint32_t corner = load_unaligned<uint32_t>(&tile.corner);
  MNMT_EACH_VECTOR {
    const int64_t row = int64_t{tile.corner.row} + r;
    const int64_t column = int64_t{tile.corner.column} + v * kLanes;
    const Vec value = value_at(r, v, row, column);
    const Vec row_floor = splat(tile.row_floors[row]);
    const Vec column_floors = vector_at(tile.column_floors + column);
    const unsigned lanes = at_least(value, smaller(row_floor, column_floors));
    const Place within{uint16_t(r), uint16_t(v * kLanes)};
    const uint32_t place = corner + load_unaligned<uint32_t>(&within);  // both halves at once, as neither overflows
    put_vector(end->values, value);
    end->lanes = lanes;
    std::memcpy(&end->place, &place, sizeof place);
    end += lanes != 0 ? 1 : 0;
  }
  return end;
}

// A `Values` of keep_hits gives vector v of tile row r, which is at `row` and `column` of the task's bands.
struct Cosines {
  Vec values[kTileRows][kTileVectors];

  __attribute__((always_inline)) Vec operator()(int r, int v, int64_t, int64_t) const { return values[r][v]; }
};

// The true cosines: each chain is summed in registers, and then added to the others.
static Hit* float_tile(const Tile& __restrict tile, Hit* __restrict hits) {
  constexpr int kPrefetchWords = 256;
  const uint32_t* rows = tile.rows;
  const uint32_t* columns = tile.columns;
  const int64_t steps_per_chain = tile.dim / kChains;

  Cosines cosines{};
  for (int chain = 0; chain < kChains; ++chain) {
    Vec sums[kTileRows][kTileVectors];
    MNMT_EACH_VECTOR sums[r][v] = Vec{};
    int64_t steps_left = steps_per_chain;
    do {
      __builtin_prefetch(rows + kPrefetchWords);
      MNMT_EACH_VECTOR {
        const Vec row = splat(load_unaligned<float>(rows + r));
        sums[r][v] = fused(row, load_unaligned<Vec>(columns + v * kLanes), sums[r][v]);
      }
      rows += kTileRows;
      columns += kTileColumns;
    } while (--steps_left != 0);
    MNMT_EACH_VECTOR cosines.values[r][v] += sums[r][v];
  }
  return keep_hits(tile, hits, cosines);
}

constexpr TileLoop kFloatLoop{kTileRows, kTileColumns, float_tile};
