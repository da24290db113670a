// One tile of the product, held in registers and then compared with its rows' and columns' floors. Included
// inside an instruction set's namespace, after mining_rows.h, `at_least` and, where bytes pay, `add_products`.

constexpr int kTileVectors = kLanes == 16 ? 4 : 2, kTileColumns = kTileVectors * kLanes;

#define MNMT_EACH_VECTOR \
  MNMT_UNROLL for (int r = 0; r < kTileRows; ++r) MNMT_UNROLL for (int v = 0; v < kTileVectors; ++v)

inline float* values_at(Hits& hits, int r, int v) { return hits.values + r * kMaxTileColumns + v * kLanes; }

inline bool compare(const Tile& tile, Hits& hits) {
  uint64_t any = 0;
  MNMT_UNROLL for (int r = 0; r < kTileRows; ++r) {
    uint64_t for_row = 0, for_columns = 0;
    MNMT_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const Vec value = at(values_at(hits, r, v));
      for_row |= uint64_t{at_least(value, splat(tile.row_floors[r]))} << v * kLanes;
      for_columns |= uint64_t{at_least(value, at(tile.column_floors + v * kLanes))} << v * kLanes;
    }
    hits.for_rows[r] = for_row, hits.for_columns[r] = for_columns;
    any |= for_row | for_columns;
  }
  return any;
}

static bool float_tile(const Tile& tile, Hits& hits) {
  const uint32_t *rows = tile.rows, *columns = tile.columns;
  const int64_t steps = tile.dim / kChains;
  MNMT_EACH_VECTOR put(values_at(hits, r, v), Vec{});
  for (int chain = 0; chain < kChains; ++chain) {
    Vec sums[kTileRows][kTileVectors];
    MNMT_EACH_VECTOR sums[r][v] = Vec{};
    int64_t step = steps;
    do {
      __builtin_prefetch(rows + 256);
      MNMT_EACH_VECTOR {
        sums[r][v] =
            fused(splat(load_unaligned<float>(rows + r)), load_unaligned<Vec>(columns + v * kLanes), sums[r][v]);
      }
      rows += kTileRows, columns += kTileColumns;
    } while (--step);
    MNMT_EACH_VECTOR put(values_at(hits, r, v), at(values_at(hits, r, v)) + sums[r][v]);
  }
  return compare(tile, hits);
}

#ifdef MNMT_BYTE_TILES
static bool byte_tile(const Tile& __restrict tile, Hits& __restrict hits) {
  const uint32_t *rows = tile.rows, *columns = tile.columns;
  const int64_t stretch = kBytes.narrow ? kRowAlignment : tile.dim;
  Ints totals[kTileRows][kTileVectors];
  MNMT_EACH_VECTOR totals[r][v] = Ints{};
  int64_t left = tile.dim;
  do {
    ByteSums sums[kTileRows][kTileVectors];
    MNMT_EACH_VECTOR sums[r][v] = load_unaligned<ByteSums>(columns + v * kLanes);
    columns += kTileColumns;
    const uint32_t* const end = rows + stretch / 4 * kTileRows;
    MNMT_PRAGMA(GCC unroll 1) do {
      MNMT_EACH_VECTOR add_products(sums[r][v], Ints{} + int32_t(rows[r]), load_unaligned<Ints>(columns + v * kLanes));
      rows += kTileRows, columns += kTileColumns;
    }
    while (rows != end);
    MNMT_EACH_VECTOR totals[r][v] += widen_sums(sums[r][v]);
  } while (left -= stretch);
  MNMT_EACH_VECTOR {
    const float* const b = tile.column_bounds + v * 4 * kLanes;
    Vec value = __builtin_convertvector(totals[r][v], Vec);
    to_upper_bound(value, tile.row_bounds[r],
                   Bound<Vec>{at(b), at(b + kLanes), at(b + 2 * kLanes), at(b + 3 * kLanes)});
    put(values_at(hits, r, v), value);
  }
  return compare(tile, hits);
}
#else
constexpr std::nullptr_t byte_tile = nullptr;
#endif

const MiningLoops& mining_loops() {
  static constexpr MiningLoops loops{kLanes, kTileColumns, kBytes, normalize, cosines, quantize, float_tile, byte_tile};
  return loops;
}
