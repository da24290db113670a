// The Transformer of mnmt/model/transformer.py, for inference: its weights, and its state while it decodes.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "decode/linear.h"
#include "decode/rows.h"

namespace mnmt::decode {

using Tokens = std::vector<int64_t>;

// A layer norm. With a null gain, there is none.
struct Norm {
  const float* gain;
  const float* shift;
};

struct AttentionBlock {
  Norm norm;
  Linear query;
  Linear key_value;
  Linear out;
  bool has_residual;  // without it, the block's output replaces the stream
};

struct FeedForwardBlock {
  Norm norm;
  Linear up;
  Linear out;
};

struct Layer {
  AttentionBlock attention;
  std::optional<AttentionBlock> cross;  // only in the decoder
  FeedForwardBlock ffn;
};

struct Stack {
  const float* positions;  // [places, width]
  Norm first_norm;         // of the embeddings
  std::vector<Layer> layers;
  Norm last_norm;
};

enum class Activation { relu, gelu, swish };

struct Network {
  Isa isa;
  int64_t width;
  int64_t heads;
  bool is_post_norm;
  Activation activation;
  const float* embedding;  // [V, width]
  float embedding_scale;
  Stack encoder;
  Stack decoder;
  Linear output;

  // Of the weights that each step of the decoder reads.
  int64_t step_bytes() const;
};

// One row of a step: a hypothesis of some sentence, and its latest token.
struct Feed {
  int64_t sentence;  // its place among the sources that were encoded
  int64_t parent;    // its row in the step before. The first step has no use for it
  int64_t token;
};

// Extends hypotheses a token at a time. Keys and values stay where they were written, and each row lists its own, so
// choosing among hypotheses copies only pointers.
class Decoder {
 public:
  Decoder(const Network& network, int threads);

  // Encodes `count` sources, and forgets those before.
  void start(const Tokens* sources, int64_t count);

  // Takes each row through the decoder's layers, at the next position.
  void step(const std::vector<Feed>& feeds);

  // [rows, V], of the last step. They are the caller's to change, until the next call.
  Rows logits();

  int threads() const { return threads_; }

 private:
  void embed(const Stack& stack, int64_t token, int64_t position, float* out) const;
  void normalize(Norm norm, Rows in, Rows out) const;
  Rows input_of(const Linear& layer, Norm norm);
  Rows block_input(Norm norm, const Linear& first);
  void add_block_output(Norm norm, const Linear& last, Rows rows, Finish finish = Finish::add);
  void feed_forward(const FeedForwardBlock& block);
  template <class KeysOf>
  void attend(const AttentionBlock& block, Rows input, int64_t most_keys, const KeysOf& keys_of);
  int64_t layer_offset(size_t layer) const;

  const Network& network_;
  const RowLoops loops_;
  const int threads_;

  Rows stream_ = {};  // [rows, width], the residual stream
  Room stream_room_;
  Room normed_room_;
  Room prepared_room_;
  Room queries_room_;
  Room hidden_room_;
  Room logits_room_;

  // A row of keys and values has those of every decoder layer, each at its layer_offset().
  Room source_room_;
  std::vector<const float*> source_rows_;  // of each source token
  std::vector<Part> spans_;                // of each sentence, in `source_rows_`
  int64_t longest_source_ = 0;
  Arena step_keys_;                 // a matrix for each position
  std::vector<const float*> past_;  // [rows, steps_]: each row's own, at each position
  int64_t steps_ = 0;
};

}  // namespace mnmt::decode
