// The loss's row logic: it cuts rows into blocks, shares them among threads and does the scalar arithmetic in
// double. Blocks are fixed and always merged left to right, so no result depends on the thread count.
#include "loss/loss.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "loss/block.h"
#include "parallel.h"

namespace mnmt {
namespace {

// Blocks that a thread takes at once: enough to repay waking it, and for large inputs several huge pages, so
// that two threads seldom wait for the same page fault.
int64_t blocks_per_task(int64_t blocks, int threads) { return std::clamp<int64_t>(blocks / (8 * threads), 8, 1024); }

// A row's summary, with what decides whether its first maximum is at the target.
struct RowSummary {
  Summary sums;
  int64_t count = 0;
  bool target_beaten = false;
};

// Restates sums over `count` columns against a larger maximum, while the other row's grows by `other_rise`.
Sums rebase(const Sums& sums, int64_t count, double max, double other_rise) {
  const double rise = max - sums.max, scale = rise == 0 ? 1 : std::exp(-rise);
  const double cross = scale == 0 ? 0 : scale * (sums.cross + sums.exp * (other_rise - rise));
  return {max, scale * sums.exp, sums.shifted - count * rise, cross};
}

void merge(RowSummary& left, const RowSummary& right) {
  const double max_a = std::max(left.sums.a.max, right.sums.a.max);
  const double max_b = std::max(left.sums.b.max, right.sums.b.max);
  Summary merged{{max_a}, {max_b}};
  const auto add = [](Sums& to, const Sums& part) {
    to.exp += part.exp, to.shifted += part.shifted, to.cross += part.cross;
  };
  for (const RowSummary* part : {&std::as_const(left), &right}) {
    add(merged.a, rebase(part->sums.a, part->count, max_a, max_b - part->sums.b.max));
    add(merged.b, rebase(part->sums.b, part->count, max_b, max_a - part->sums.a.max));
  }
  left = {merged, left.count + right.count, left.target_beaten || right.target_beaten};
}

// A term with no weight adds nothing, even where it is infinite.
double weigh(double weight, double term) { return weight == 0 ? 0 : weight * term; }

// Gives every NaN the bits that the bfloat16 store relies on.
float narrow(double x) { return std::isnan(x) ? NAN : float(x); }

template <class T>
class Rows {
 public:
  Rows(const Problem& problem, std::optional<int64_t> ignore_index, View grad_a, View grad_b)
      : p_(problem),
        ignore_index_(ignore_index),
        grad_a_(grad_a),
        grad_b_(grad_b),
        blocks_((problem.vocab + kBlock - 1) / kBlock),
        grain_(blocks_per_task(problem.rows * blocks_, problem.threads)),
        kernels_(kernels()) {}

  void forward(float* loss, Saved* saved) const {
    if (!has_few_rows()) {
      for_each_row([&](int64_t row) { loss[row] = forward_row(row, saved[row]); });
      return;
    }
    std::vector<RowSummary> parts(p_.rows * blocks_);
    for_each_block([&](int64_t row, int64_t block) {
      if (is_counted(row)) parts[row * blocks_ + block] = summarize(row, block);
    });
    for (int64_t row = 0; row < p_.rows; ++row)
      loss[row] = merge_row(row, saved[row], [&](int64_t block) { return parts[row * blocks_ + block]; });
  }

  void backward(const Saved* saved, const float* upstream) const {
    for_each_block([&](int64_t row, int64_t block) { backward_block(row, block, saved[row], upstream[row]); });
  }

  void fused(const float* upstream, float* loss, Saved* saved) const {
    if (has_few_rows()) {
      forward(loss, saved);
      backward(saved, upstream);
      return;
    }
    for_each_row([&](int64_t row) {
      loss[row] = forward_row(row, saved[row]);
      for (int64_t block = 0; block < blocks_; ++block) backward_block(row, block, saved[row], upstream[row]);
    });
  }

 private:
  BlockKernels<T> kernels() const {
    const unsigned outputs = (grad_a_.data ? GRAD_A : 0u) | (grad_b_.data ? GRAD_B : 0u);
    const unsigned trained = p_.terms.k0 == 0 ? p_.work & ~KL_AB : p_.work;  // the stats alone may ask for that KL
    return {MNMT_FOR_ISA(p_.isa, block_kernels<T>(p_.work, outputs)).summarize,
            MNMT_FOR_ISA(p_.isa, block_kernels<T>(trained, outputs)).gradient};
  }

  // Too few to share out, so the threads share their blocks.
  bool has_few_rows() const { return p_.rows < 8 * p_.threads; }

  bool is_counted(int64_t row) const {
    return p_.target[row] != ignore_index_ && 0 <= p_.target[row] && p_.target[row] < p_.vocab;
  }

  template <class Body>
  void for_each_row(const Body& body) const {
    parallel_for(p_.rows, (grain_ + blocks_ - 1) / blocks_, p_.threads, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) body(row);
    });
  }

  template <class Body>
  void for_each_block(const Body& body) const {
    parallel_for(p_.rows * blocks_, grain_, p_.threads, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) body(i / blocks_, i % blocks_);
    });
  }

  float forward_row(int64_t row, Saved& saved) const {
    return merge_row(row, saved, [&](int64_t block) { return summarize(row, block); });
  }

  // The row's loss, from the summary of each of its blocks.
  template <class Part>
  float merge_row(int64_t row, Saved& saved, const Part& part) const {
    saved = {};
    if (!is_counted(row)) return 0;
    RowSummary summary = part(0);
    for (int64_t block = 1; block < blocks_; ++block) merge(summary, part(block));
    return finish(row, summary, saved);
  }

  void backward_block(int64_t row, int64_t index, const Saved& saved, float upstream) const {
    const int64_t start = index * kBlock;
    const int count = columns_from(start);
    T* out_a = at(grad_a_, row, start);
    T* out_b = at(grad_b_, row, start);
    if (!saved.counted) {
      for (T* out : {out_a, out_b})
        if (out) std::fill_n(out, count, T{});
      return;
    }
    T staged_a[kBlock], staged_b[kBlock];
    const T* a = block(p_.a, row, start, staged_a);
    const T* b = block(p_.b, row, start, staged_b);
    // Only the block that holds the target reads it: another may already have overwritten it.
    const int64_t target = p_.target[row] - start;
    const bool has_target = 0 <= target && target < count;
    const auto [slope_a, slope_b] =
        slopes(saved, upstream, has_target ? a + target : nullptr, has_target && b ? b + target : nullptr);
    kernels_.gradient(a, b, out_a, out_b, count, target, slope_a, slope_b);
  }

  int columns_from(int64_t start) const { return std::min<int64_t>(kBlock, p_.vocab - start); }

  T* at(const View& view, int64_t row, int64_t column) const {
    if (!view.data) return nullptr;
    return reinterpret_cast<T*>(view.data) + row / p_.inner * view.outer_stride + row % p_.inner * view.inner_stride +
           column * view.column_stride;
  }

  // A block's columns side by side: where they lie, or gathered into `staged`.
  const T* block(const View& view, int64_t row, int64_t start, T* staged) const {
    const T* from = at(view, row, start);
    if (!from || view.column_stride == 1) return from;
    for (int i = 0, count = columns_from(start); i < count; ++i) staged[i] = from[i * view.column_stride];
    return staged;
  }

  RowSummary summarize(int64_t row, int64_t index) const {
    T staged_a[kBlock], staged_b[kBlock];
    const int64_t start = index * kBlock;
    const int count = columns_from(start);
    const T* a = block(p_.a, row, start, staged_a);
    RowSummary summary{kernels_.summarize(a, block(p_.b, row, start, staged_b), count), count};
    if (p_.work & STATS) {
      const float at_target = widen(*at(p_.a, row, p_.target[row]));
      const T* before = a + std::clamp<int64_t>(p_.target[row] - start, 0, count);
      const auto ties = [&](T value) { return widen(value) == at_target; };
      summary.target_beaten =
          summary.sums.a.max > at_target || (summary.sums.a.max == at_target && std::any_of(a, before, ties));
    }
    return summary;
  }

  float finish(int64_t row, const RowSummary& summary, Saved& saved) const {
    const auto& [w0, w1, k0, k1, smoothing] = p_.terms;
    const auto nll = [&](const View& view, const Sums& sums) {
      return std::log(sums.exp) + (sums.max - widen(*at(view, row, p_.target[row])));
    };
    const auto ce = [&, smoothing = smoothing](double nll, const Sums& sums) {
      return (1 - smoothing) * nll + weigh(smoothing, std::log(sums.exp) - sums.shifted / p_.vocab);
    };
    const auto kl = [](const Sums& from, const Sums& to) {
      return from.cross / from.exp + std::log(to.exp / from.exp);
    };
    const Sums &a = summary.sums.a, &b = summary.sums.b;
    const double nll_a = nll(p_.a, a), ce_a = ce(nll_a, a);
    const double kl_ab = p_.work & KL_AB ? kl(a, b) : 0, kl_ba = p_.work & KL_BA ? kl(b, a) : 0;
    saved.max_a = a.max, saved.log_sum_a = std::log(a.exp);
    if (p_.work & PAIRED) saved.max_b = b.max, saved.log_sum_b = std::log(b.exp);
    saved.kl_ab = kl_ab, saved.kl_ba = kl_ba, saved.counted = 1;
    if (p_.work & STATS)
      saved.nll = nll_a, saved.ce = ce_a, saved.correct = !summary.target_beaten && !std::isnan(nll_a);
    return weigh(w0, ce_a) + (w1 == 0 ? 0 : w1 * ce(nll(p_.b, b), b)) + weigh(k0, kl_ab) + weigh(k1, kl_ba);
  }

  struct Side {
    double max, log_sum, kl, ce_weight, kl_weight;
    const T* at_target;
    double log_target() const { return at_target ? (widen(*at_target) - max) - log_sum : 0; }
  };

  std::pair<Slope, Slope> slopes(const Saved& saved, double upstream, const T* a_target, const T* b_target) const {
    const Side a{saved.max_a, saved.log_sum_a, saved.kl_ab, p_.terms.w0, p_.terms.k0, a_target};
    const Side b{saved.max_b, saved.log_sum_b, saved.kl_ba, p_.terms.w1, p_.terms.k1, b_target};
    return {slope(a, b, upstream), slope(b, a, upstream)};
  }

  // The gradient's formula, with the row's constants folded. Here p is this side's softmax and q the other's.
  Slope slope(const Side& own, const Side& other, double upstream) const {
    const double smoothing = p_.terms.smoothing, uniform = smoothing / p_.vocab;
    const double own_scale = upstream * std::exp(-own.log_sum);
    const double log_ratio = weigh(own.kl_weight, other.log_sum - own.log_sum - own.kl);
    double at_target = 0;
    if (own.at_target) {
      const double log_p = own.log_target(), log_q = other.log_target(), p = std::exp(log_p);
      at_target = own.ce_weight * (p - (1 - smoothing) - uniform) + weigh(own.kl_weight * p, log_p - log_q - own.kl) +
                  weigh(other.kl_weight, p - std::exp(log_q));
    }
    return {float(own.max),
            narrow(own_scale * (own.ce_weight + other.kl_weight + log_ratio)),
            narrow(own_scale * own.kl_weight),
            narrow(upstream * std::exp(-other.log_sum) * other.kl_weight),
            narrow(upstream * own.ce_weight * uniform),
            narrow(upstream * at_target)};
  }

  const Problem& p_;
  const std::optional<int64_t> ignore_index_;
  const View grad_a_;
  const View grad_b_;
  const int64_t blocks_;
  const int64_t grain_;  // in blocks
  const BlockKernels<T> kernels_;
};

}  // namespace

void loss_forward(const Problem& problem, std::optional<int64_t> ignore_index, float* loss, Saved* saved) {
  with_type(problem.dtype, [&](auto t) { Rows<decltype(t)>(problem, ignore_index, {}, {}).forward(loss, saved); });
}

void loss_backward(const Problem& problem, const Saved* saved, const float* upstream, View grad_a, View grad_b) {
  with_type(problem.dtype, [&](auto t) { Rows<decltype(t)>(problem, {}, grad_a, grad_b).backward(saved, upstream); });
}

void loss_fused(const Problem& problem, std::optional<int64_t> ignore_index, const float* upstream, float* loss,
                Saved* saved, View grad_a, View grad_b) {
  with_type(problem.dtype,
            [&](auto t) { Rows<decltype(t)>(problem, ignore_index, grad_a, grad_b).fused(upstream, loss, saved); });
}

}  // namespace mnmt
