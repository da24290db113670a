// The rows of add_norm. Included inside an instruction set's namespace, after steps.h.
//
// A row is worked on in scratch, as float32 in the order of its columns, and padded with zeros to whole steps.

// MurmurHash3's finaliser, of one number or of each lane.
template <class Word>
inline Word mix(Word x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

class NormRows {
 public:
  NormRows(const AddNorm& problem, int64_t part, float* scratch)
      : p_(problem),
        begin_(part * kRowsPerPart),
        end_(begin_ + kRowsPerPart < problem.rows ? begin_ + kRowsPerPart : problem.rows),
        width_(problem.width),
        padded_(whole_steps(problem.width)),
        scratch_(scratch) {}

  void forward(const AddNormForward& t) const {
    float* x = cleared(0);
    float* gain = cleared(1);
    float* shift = cleared(2);
    add(p_.gain, 0, gain);
    add(t.shift, 0, shift);
    for (int64_t row = begin_; row < end_; ++row) {
      cleared(0);
      add(t.branch, p_.branch_dtype, row, x);
      add(t.bias, 0, x);
      drop(row, x);
      add(t.residual, row, x);
      write(x, t.total, row);
      if (p_.gain) {
        const float inverse_deviation = centre(x);
        for (int64_t j = 0; j < padded_; j += kLanes)
          put(x + j, vec(x + j) * inverse_deviation * vec(gain + j) + vec(shift + j));
      }
      write(x, t.normed, p_.normed_dtype, row);
      write(x, t.wide, row);
    }
  }

  void backward(const AddNormBackward& t) const {
    float* gain = cleared(2);
    float* grad_bias = cleared(3);
    float* grad_gain = cleared(4);
    float* grad_shift = cleared(5);
    add(p_.gain, 0, gain);
    for (int64_t row = begin_; row < end_; ++row) {
      float* grad = cleared(0);
      add(t.grad_normed, p_.normed_dtype, row, grad);
      add(t.grad_wide, row, grad);
      if (p_.gain) {
        float* x = cleared(1);
        add(t.total, row, x);
        through_norm(x, gain, grad, grad_gain, grad_shift);
      }
      add(t.grad_total, row, grad);
      write(grad, t.grad_residual, row);
      drop(row, grad);
      write(grad, t.grad_branch, p_.branch_dtype, row);
      add(grad, 0, grad_bias);
    }
    const int64_t first = 3 * (begin_ / kRowsPerPart);
    write(grad_bias, t.parts, first);
    write(grad_gain, t.parts, first + 1);
    write(grad_shift, t.parts, first + 2);
  }

 private:
  float* cleared(int which) const {
    float* row = scratch_ + which * padded_;
    std::memset(row, 0, padded_ * sizeof(float));
    return row;
  }

  // Adds a row of the matrix, if there is such a matrix.
  template <class T>
  void add(const T* matrix, int64_t row, float* to) const {
    if (!matrix) return;
    const int64_t width = width_;
    for (int64_t j = 0; j < width; j += kStep) {
      prefetch_step(matrix + row * width + j, 2 * width);
      const Pair term = to_column_order<T>(load_step(matrix + row * width, j, width, T{}));
      const Pair sum = load(to + j);
      store(to + j, {sum.first + term.first, sum.second + term.second});
    }
  }

  template <class T>
  void write(const float* from, T* matrix, int64_t row) const {
    if (!matrix) return;
    const int64_t width = width_;
    for (int64_t j = 0; j < width; j += kStep)
      store_step(matrix + row * width, j, width, from_column_order<T>(load(from + j)));
  }

  void add(const void* matrix, Dtype dtype, int64_t row, float* to) const {
    if (dtype == Dtype::float32) add(static_cast<const float*>(matrix), row, to);
    if (dtype == Dtype::float16) add(static_cast<const Half*>(matrix), row, to);
    if (dtype == Dtype::bfloat16) add(static_cast<const BFloat*>(matrix), row, to);
  }

  void write(const float* from, void* matrix, Dtype dtype, int64_t row) const {
    if (dtype == Dtype::float32) write(from, static_cast<float*>(matrix), row);
    if (dtype == Dtype::float16) write(from, static_cast<Half*>(matrix), row);
    if (dtype == Dtype::bfloat16) write(from, static_cast<BFloat*>(matrix), row);
  }

  // Dropout, which is its own derivative. It multiplies, so that a value that is not finite stays so.
  void drop(int64_t row, float* x) const {
    if (!p_.keys) return;
    constexpr uint32_t kStride = 0x9e3779b9u;
    const int32_t threshold = p_.threshold;
    const Vec scale = splat(0x1p24f / (0x1p24f - threshold));
    Bits counter = mix(uint32_t(p_.keys[row]) + p_.site * kStride) + Bits(lane_numbers()) * kStride;
    for (int64_t j = 0; j < padded_; j += kLanes) {
      put(x + j, vec(x + j) * (Ints(mix(counter) >> 8) >= threshold ? scale : Vec{}));
      counter += kLanes * kStride;
    }
  }

  // Subtracts the mean, and returns 1 / the standard deviation.
  float centre(float* x) const {
    Vec sum = {};
    for (int64_t j = 0; j < padded_; j += kLanes) sum += vec(x + j);
    const float mean = lane_sum(sum) / width_;
    Vec squares = {};
    for (int64_t j = 0; j < padded_; j += kLanes) {
      const Vec centred = lane_numbers() < int(width_ - j) ? vec(x + j) - mean : Vec{};
      put(x + j, centred);
      squares += centred * centred;
    }
    return 1 / __builtin_sqrtf(lane_sum(squares) / width_ + kNormEpsilon);
  }

  // Turns the gradient of the norm's output into that of its input x, and adds to those of the gain and the shift.
  // With u the standardised x and g = grad·gain, it is (g − mean(g) − u·mean(g·u)) / deviation.
  void through_norm(float* x, const float* gain, float* grad, float* grad_gain, float* grad_shift) const {
    const float inverse_deviation = centre(x);
    Vec sum_g = {};
    Vec sum_gu = {};
    for (int64_t j = 0; j < padded_; j += kLanes) {
      const Vec u = vec(x + j) * inverse_deviation;
      const Vec upstream = vec(grad + j);
      const Vec g = upstream * vec(gain + j);
      put(grad_gain + j, vec(grad_gain + j) + upstream * u);
      put(grad_shift + j, vec(grad_shift + j) + upstream);
      put(x + j, u);
      put(grad + j, g);
      sum_g += g;
      sum_gu += g * u;
    }
    const float mean_g = lane_sum(sum_g) / width_;
    const float mean_gu = lane_sum(sum_gu) / width_;
    for (int64_t j = 0; j < padded_; j += kLanes)
      put(grad + j, (vec(grad + j) - mean_g - vec(x + j) * mean_gu) * inverse_deviation);
  }

  const AddNorm& p_;
  const int64_t begin_;
  const int64_t end_;
  const int64_t width_;
  const int64_t padded_;
  float* const scratch_;
};

inline void add_norm_part(const AddNorm& problem, const AddNormForward& tensors, int64_t part, float* scratch) {
  NormRows(problem, part, scratch).forward(tensors);
}

inline void add_norm_part(const AddNorm& problem, const AddNormBackward& tensors, int64_t part, float* scratch) {
  NormRows(problem, part, scratch).backward(tensors);
}

AddNormLoops add_norm_loops() { return {add_norm_part, add_norm_part}; }
