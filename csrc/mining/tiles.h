// The interface between the search and its vector loops, which see one tile of the product at a time.
#pragma once

#include "isa.h"
#include "mining/select.h"

namespace mnmt {

// A tile is a few rows of x by some rows of y, which are called its columns. Its sums fill most of the registers.
constexpr int kMaxTileVectors = 24;
constexpr int kMaxTileColumns = 64;
constexpr int kMaxLanes = 16;

constexpr int kWordBytes = 4;

// What a tile multiplies.
enum class Numbers { floats, bytes };

// How an instruction set multiplies bytes. It takes one factor as unsigned, so `bias` is added to the rows' bytes. That
// adds bias · (the sum of a column's bytes) to a product, so a column's sums start from the negative of that.
struct ByteFormat {
  int limit;  // a stored number lies in [-limit, limit]
  int bias;
  // Whether products add up in 16 bits, two lanes to a column, in stretches of kRowAlignment dimensions. The sums
  // wrap around, and still come out right because no lane's share of a stretch has a norm above √32767.
  // Otherwise they add up in 32 bits, in one stretch of all the dimensions.
  bool narrow;
};

// A pair of rows. Each counts from the start of its band, the part of its side that a task works on.
struct Place {
  uint16_t row;
  uint16_t column;
};

// A pair that may be a neighbour of its row or of its column.
struct Candidate {
  Place place;
  float upper;  // at least its true cosine
};

// What one tile reads. Each panel is a sequence of steps, and a step has a 4-byte word for each row or column.
//
//   floats: a word is one dimension. The steps go through chain 0's dimensions, then chain 1's, and so on.
//   bytes:  a word is four consecutive dimensions. A step of starting sums begins each stretch of the columns.
struct Tile {
  const uint32_t* rows;     // [steps, TileLoop::rows]
  const uint32_t* columns;  // [steps, TileLoop::columns]
  int64_t dim;
  Place corner;  // of its first row and column
  // The rest have an entry for each row or column of the task's bands.
  Bound<const float*> row_bounds;
  Bound<const float*> column_bounds;
  const float* row_floors;
  const float* column_floors;
};

inline Bound<float> bound_at(const Bound<const float*>& bounds, int64_t i) {
  return {bounds.scale[i], bounds.offset[i], bounds.norm[i], bounds.error[i]};
}

// One of a tile's vectors, in which some value reaches its row's floor or its column's. The values are true cosines
// from floats, and upper bounds from bytes.
struct alignas(64) Hit {
  float values[kMaxLanes];
  uint32_t lanes;  // a bit for each value that reaches a floor
  Place place;     // of lane 0. The other lanes are the next columns
};

// One instruction set's loops for one kind of `Numbers`.
struct TileLoop {
  int rows;
  int columns;
  // Appends the tile's hits and returns their new end. It may write kMaxTileVectors, whatever it keeps.
  Hit* (*add_hits)(const Tile&, Hit* end);  // null where the instruction set has no product of bytes
  // The rest is for bytes.
  ByteFormat format;
  // Mixes the dimensions of `centred` [dim] in place, and rounds it into `bytes` [dim]. The bound's offset is zero.
  Bound<float> (*quantize)(float* centred, int64_t dim, int8_t* bytes);
};

// One instruction set's loops, from row_loops.h and tile_loops.h.
struct MiningLoops {
  // `row` [dim] is finite and not zero. `unit` gets it at length 1, and zeros up to a multiple of kRowAlignment.
  void (*normalize)(const float* row, int64_t dim, float* unit);
  // out[i] is the cosine of `row` with row chosen[i] of `others`, for each i below `count`.
  void (*cosines)(const float* row, const float* others, int64_t dim, const int32_t* chosen, int count, float* out);
  // out[i] is the cosine of candidates[i], for bands that begin at `rows` and `columns`.
  void (*rescore)(const float* rows, const float* columns, int64_t dim, const Candidate* candidates, int count,
                  float* out);
  TileLoop floats;
  TileLoop bytes;

  const TileLoop& tile(Numbers numbers) const { return numbers == Numbers::floats ? floats : bytes; }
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
