// Tiles of bytes, whose exact integer products give upper bounds on the cosines. Included inside an instruction set's
// namespace, after tile_loops.h, kBytes, `add_products` and `widen_sums`.

inline Ints same_word(const uint32_t* word) { return Ints{} + int32_t(*word); }
inline Ints words_at(const uint32_t* words) { return load_unaligned<Ints>(words); }

// A `Values` of keep_hits.
struct UpperBounds {
  const Tile& tile;
  const Ints (&products)[kTileRows][kTileVectors];

  __attribute__((always_inline)) Vec operator()(int r, int v, int64_t row, int64_t column) const {
    const Bound<const float*>& b = tile.column_bounds;
    const Bound<Vec> column_bounds{vector_at(b.scale + column), vector_at(b.offset + column),
                                   vector_at(b.norm + column), vector_at(b.error + column)};
    Vec value = __builtin_convertvector(products[r][v], Vec);
    to_upper_bound(value, bound_at(tile.row_bounds, row), column_bounds);
    return value;
  }
};

static Hit* byte_tile(const Tile& __restrict tile, Hit* __restrict hits) {
  const uint32_t* rows = tile.rows;
  const uint32_t* columns = tile.columns;
  const int64_t stretch = kBytes.narrow ? kRowAlignment : tile.dim;

  Ints totals[kTileRows][kTileVectors];
  MNMT_EACH_VECTOR totals[r][v] = Ints{};
  int64_t dimensions_left = tile.dim;
  do {
    ByteSums sums[kTileRows][kTileVectors];
    MNMT_EACH_VECTOR sums[r][v] = load_unaligned<ByteSums>(columns + v * kLanes);  // the starting sums
    columns += kTileColumns;
    const uint32_t* const stretch_end = rows + stretch / kWordBytes * kTileRows;
    MNMT_PRAGMA(GCC unroll 1) do {
      MNMT_EACH_VECTOR add_products(sums[r][v], same_word(rows + r), words_at(columns + v * kLanes));
      rows += kTileRows;
      columns += kTileColumns;
    }
    while (rows != stretch_end);
    MNMT_EACH_VECTOR totals[r][v] += widen_sums(sums[r][v]);
    dimensions_left -= stretch;
  } while (kBytes.narrow && dimensions_left != 0);
  return keep_hits(tile, hits, UpperBounds{tile, totals});
}

constexpr TileLoop kByteLoop{kTileRows, kTileColumns, byte_tile, kBytes, quantize<kBytes>};
