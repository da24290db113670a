#include "decode/network.h"

#include <algorithm>

#include "parallel.h"

namespace mnmt::decode {
namespace {

// Calls body(row) for each row. A thread takes enough at a time to be worth its while.
template <class Body>
void for_each_row(int64_t rows, int64_t width, int threads, const Body& body) {
  constexpr int64_t kLeastFloats = 16'384;
  parallel_for(rows, divide_up(kLeastFloats, width), threads, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row);
  });
}

std::vector<const float*> addresses(Rows rows) {
  std::vector<const float*> each(rows.count);
  for (int64_t row = 0; row < rows.count; ++row) each[row] = rows[row];
  return each;
}

}  // namespace

int64_t Network::step_bytes() const {
  int64_t bytes = output.bytes();
  for (const Layer& layer : decoder.layers) {
    bytes += layer.attention.query.bytes() + layer.attention.key_value.bytes() + layer.attention.out.bytes();
    bytes += layer.cross->query.bytes() + layer.cross->out.bytes();
    bytes += layer.ffn.up.bytes() + layer.ffn.out.bytes();
  }
  return bytes;
}

Decoder::Decoder(const Network& network, int threads)
    : network_(network), loops_(MNMT_FOR_ISA(network.isa, row_loops())), threads_(threads) {}

void Decoder::start(const Tokens* sources, int64_t count) {
  steps_ = 0;
  step_keys_.clear();
  longest_source_ = 0;
  spans_.clear();
  std::vector<int64_t> owners;  // each token's sentence
  for (int64_t sentence = 0; sentence < count; ++sentence) {
    const int64_t length = sources[sentence].size();
    spans_.push_back({int64_t(owners.size()), length});
    owners.insert(owners.end(), length, sentence);
    longest_source_ = std::max(longest_source_, length);
  }

  const Stack& encoder = network_.encoder;
  stream_ = stream_room_.rows(owners.size(), network_.width);
  for_each_row(stream_.count, network_.width, threads_, [&](int64_t row) {
    const int64_t position = row - spans_[owners[row]].first;
    embed(encoder, sources[owners[row]][position], position, stream_[row]);
  });

  // Until the decoder's keys and values are written, the encoder's layers use their place.
  const Rows keys = source_room_.rows(stream_.count, layer_offset(network_.decoder.layers.size()));
  source_rows_ = addresses(keys);
  for (const Layer& layer : encoder.layers) {
    const Rows input = block_input(layer.attention.norm, layer.attention.query);
    layer.attention.key_value.multiply(input, keys, Finish::store, threads_);
    attend(layer.attention, input, longest_source_, [&](int64_t row) {
      const Part span = spans_[owners[row]];
      return Keys{&source_rows_[span.first], span.count, /*offset=*/0};
    });
    feed_forward(layer.ffn);
  }

  const std::vector<Layer>& layers = network_.decoder.layers;
  const Rows memory = input_of(layers[0].cross->key_value, encoder.last_norm);
  for (size_t i = 0; i < layers.size(); ++i)
    layers[i].cross->key_value.multiply(memory, keys.from_column(layer_offset(i)), Finish::store, threads_);
}

void Decoder::step(const std::vector<Feed>& feeds) {
  const Stack& decoder = network_.decoder;
  const int64_t rows = feeds.size();
  const int64_t position = steps_++;
  stream_ = stream_room_.rows(rows, network_.width);
  for_each_row(rows, network_.width, threads_,
               [&](int64_t row) { embed(decoder, feeds[row].token, position, stream_[row]); });

  // Each row inherits its parent's keys and values, and has this step's too.
  const Rows keys = step_keys_.rows(rows, layer_offset(decoder.layers.size()));
  std::vector<const float*> past;
  past.reserve(rows * steps_);
  for (int64_t row = 0; row < rows; ++row) {
    const auto inherited = past_.begin() + feeds[row].parent * position;
    past.insert(past.end(), inherited, inherited + position);
    past.push_back(keys[row]);
  }
  past_ = std::move(past);

  for (size_t i = 0; i < decoder.layers.size(); ++i) {
    const Layer& layer = decoder.layers[i];
    const int64_t offset = layer_offset(i);

    const Rows input = block_input(layer.attention.norm, layer.attention.query);
    layer.attention.key_value.multiply(input, keys.from_column(offset), Finish::store, threads_);
    attend(layer.attention, input, steps_, [&](int64_t row) { return Keys{&past_[row * steps_], steps_, offset}; });

    attend(*layer.cross, block_input(layer.cross->norm, layer.cross->query), longest_source_, [&](int64_t row) {
      const Part span = spans_[feeds[row].sentence];
      return Keys{&source_rows_[span.first], span.count, offset};
    });
    feed_forward(layer.ffn);
  }
}

Rows Decoder::logits() {
  const Linear& output = network_.output;
  const Rows logits = logits_room_.rows(stream_.count, output.outputs());
  output.multiply(input_of(output, network_.decoder.last_norm), logits, Finish::store, threads_);
  return logits;
}

void Decoder::embed(const Stack& stack, int64_t token, int64_t position, float* out) const {
  const int64_t width = network_.width;
  const float* embedded = network_.embedding + token * width;
  const float* place = stack.positions + position * width;
  for (int64_t i = 0; i < width; ++i) out[i] = place[i] + network_.embedding_scale * embedded[i];
  if (stack.first_norm.gain) loops_.normalize(out, width, stack.first_norm.gain, stack.first_norm.shift, out);
}

void Decoder::normalize(Norm norm, Rows in, Rows out) const {
  for_each_row(in.count, network_.width, threads_,
               [&](int64_t row) { loops_.normalize(in[row], network_.width, norm.gain, norm.shift, out[row]); });
}

// The stream, through the norm if there is one, as the layer reads it.
Rows Decoder::input_of(const Linear& layer, Norm norm) {
  if (!norm.gain) return layer.prepare(stream_, prepared_room_, threads_);
  const Rows normed = normed_room_.rows(stream_.count, network_.width);
  normalize(norm, stream_, normed);
  return layer.prepare(normed, prepared_room_, threads_);
}

// What a block's first layer reads. The block's norm comes here, or else in add_block_output().
Rows Decoder::block_input(Norm norm, const Linear& first) {
  return input_of(first, network_.is_post_norm ? Norm{} : norm);
}

// Takes the rows through a block's last layer, and adds them to the stream, or stores them there.
void Decoder::add_block_output(Norm norm, const Linear& last, Rows rows, Finish finish) {
  last.multiply(last.prepare(rows, prepared_room_, threads_), stream_, finish, threads_);
  if (network_.is_post_norm) normalize(norm, stream_, stream_);
}

void Decoder::feed_forward(const FeedForwardBlock& block) {
  const int64_t size = block.up.outputs();
  const Rows input = block_input(block.norm, block.up);
  const Rows hidden = hidden_room_.rows(stream_.count, size);
  if (network_.activation == Activation::relu) {
    block.up.multiply(input, hidden, Finish::relu, threads_);
  } else {
    const auto activate = network_.activation == Activation::gelu ? loops_.gelu : loops_.swish;
    block.up.multiply(input, hidden, Finish::store, threads_);
    for_each_row(hidden.count, size, threads_, [&](int64_t row) { activate(hidden[row], size); });
  }
  add_block_output(block.norm, block.out, hidden);
}

// The rest of an attention block, whose keys and values have been written. keys_of(row) says where they are.
template <class KeysOf>
void Decoder::attend(const AttentionBlock& block, Rows input, int64_t most_keys, const KeysOf& keys_of) {
  const int64_t width = network_.width;
  const Heads heads = {network_.heads, width / network_.heads};
  const Rows queries = queries_room_.rows(input.count, width);
  block.query.multiply(input, queries, Finish::store, threads_);

  constexpr int64_t kLeastWork = 32'768;  // of a thread's turn, in columns of keys
  const int64_t grain = divide_up(kLeastWork, most_keys * width);
  const int64_t scratch = heads.count * padded_to_any_step(most_keys);
  const Rows attended = hidden_room_.rows(input.count, width);
  parallel_with_scratch(input.count, grain, threads_, scratch, [&](int64_t row, Worker worker) {
    loops_.attend(heads, queries[row], keys_of(row), worker.scratch, attended[row]);
  });
  add_block_output(block.norm, block.out, attended, block.has_residual ? Finish::add : Finish::store);
}

// Each layer has room for whole steps, since a product writes them.
int64_t Decoder::layer_offset(size_t layer) const { return layer * padded_to_any_step(2 * network_.width); }

}  // namespace mnmt::decode
