// The interface between the search and its vector loops, which see one tile of the product at a time.
#pragma once

#include "isa.h"
#include "mining/select.h"

namespace mnmt {

constexpr int kTileRows = 6, kMaxTileColumns = 64;

// How an instruction set multiplies bytes. The rows' bytes are unsigned, so `limit` is added to them, and each
// stretch of a column begins with the sum that takes that out again.
struct ByteFormat {
  int limit;  // of a stored number's size
  // Whether products add up in 16 bits, two lanes to a column, in stretches of kRowAlignment dimensions. The sums
  // wrap around, and still come out right because no lane's share of a stretch has a norm above √32767.
  // Otherwise they add up in 32 bits, in one stretch.
  bool narrow;
};

// Both panels are sequences of steps. A step holds one 4-byte word for each row or column: four bytes of
// consecutive dimensions, or one float, with the dimensions in the order of the cosine's chains.
struct Tile {
  const uint32_t *rows, *columns;
  int64_t dim;
  const Bound<float>* row_bounds;
  const float* column_bounds;  // a Bound<Vec> for each vector of columns
  const float *row_floors, *column_floors;
};

struct Hits {
  alignas(64) float values[kTileRows * kMaxTileColumns];
  // Bit j of word i: that value reaches row i's floor, or column j's.
  uint64_t for_rows[kTileRows], for_columns[kTileRows];
};

struct MiningLoops {
  int lanes, tile_columns;
  ByteFormat bytes;
  // `row` is finite and not zero. `unit` is padded to kRowAlignment.
  void (*normalize)(const float* row, int64_t dim, float* unit);
  // Of `row` with each of the chosen `others`.
  void (*cosines)(const float* row, const float* others, int64_t dim, const int32_t* chosen, int count, float* out);
  // Fills `centred` and `bytes`, and all of the bound but its offset.
  Bound<float> (*quantize)(const float* row, const float* centre, int64_t dim, float* centred, int8_t* bytes);
  // Each tells whether there was a hit. Values are cosines from floats, and upper bounds from bytes.
  bool (*float_tile)(const Tile&, Hits&);
  bool (*byte_tile)(const Tile&, Hits&);  // null where bytes are no faster
};

// clang-format off
namespace avx512_vnni { const MiningLoops& mining_loops(); }
namespace avx512      { const MiningLoops& mining_loops(); }
namespace avx2        { const MiningLoops& mining_loops(); }
namespace portable    { const MiningLoops& mining_loops(); }
// clang-format on

inline const MiningLoops& mining_loops([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
  if (isa == Isa::avx512_vnni) return avx512_vnni::mining_loops();
  if (isa == Isa::avx512) return avx512::mining_loops();
  if (isa == Isa::avx2) return avx2::mining_loops();
#endif
  return portable::mining_loops();
}

}  // namespace mnmt
