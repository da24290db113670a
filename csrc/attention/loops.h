// One head of one sentence, in float32. Included inside an instruction set's namespace, after steps.h.
//
// load() may permute a head's elements. Queries and keys are permuted alike, and store() undoes it for the values.

template <class T>
class Head {
 public:
  Head(const Attention& problem, int64_t group, int64_t head, Scratch scratch)
      : p_(problem),
        queries_(problem.queries[group]),
        keys_(problem.keys[group]),
        offset_(head * problem.size),
        size_(whole_steps(problem.size)),
        columns_(whole_steps(keys_.count)),
        scale_(1 / __builtin_sqrtf(problem.size)),
        scratch_(scratch) {}

  void forward(Matrix out) const {
    if (queries_.count < kFewQueries) {
      for (int64_t i = 0; i < queries_.count; ++i) one_query(i, out);
      return;
    }
    float* p = table(0);
    probabilities(stage(p_.q, false, 0), stage(p_.k, true, 1), p);
    multiply({p, columns_, 1}, stage(p_.v, true, 3), queries_.count, keys_.count, size_, writer(out, false));
  }

  void backward(const AttentionGradients& grad) const {
    const int64_t n = queries_.count, m = keys_.count;
    const float *q = stage(p_.q, false, 0), *k = stage(p_.k, true, 1), *grad_out = stage(grad.out, false, 4);
    float *p = table(0), *grad_s = table(1);
    probabilities(q, k, p);
    multiply({grad_out, size_, 1}, transposed(stage(p_.v, true, 3), 5), n, size_, columns_, filler(grad_s));
    for (int64_t i = 0; i < n * columns_; i += columns_) {
      Vec sum = {};
      for (int64_t j = i; j < i + columns_; j += kLanes) sum += vec(p + j) * vec(grad_s + j);
      const float mean = lane_sum(sum);
      for (int64_t j = i; j < i + columns_; j += kLanes)
        put(grad_s + j, vec(p + j) * (vec(grad_s + j) - mean) * scale_);
    }
    multiply({p, 1, columns_}, grad_out, m, n, size_, writer(grad.v, true));
    multiply({grad_s, columns_, 1}, k, n, m, size_, writer(grad.q, false));
    multiply({grad_s, 1, columns_}, q, m, n, size_, writer(grad.k, true));
  }

 private:
  static constexpr int kFewQueries = 6;  // for fewer, transposing the keys costs more than it saves

  struct Strided {
    const float* data;
    int64_t row, column;
  };

  float* panel(int which) const { return scratch_.data + which * scratch_.panel; }
  float* table(int which) const { return panel(6) + which * scratch_.table; }

  T* row(Matrix matrix, bool of_keys, int64_t i) const {
    i += of_keys ? keys_.start : queries_.start;
    return reinterpret_cast<T*>(matrix.data) + (of_keys && p_.key_rows ? p_.key_rows[i] : i) * matrix.stride + offset_;
  }

  Pair read(const T* from, int64_t column) const { return load_step(from, column, p_.size, T{}); }

  void write(T* to, int64_t column, Pair v) const { store_step(to, column, p_.size, v); }

  auto writer(Matrix to, bool of_keys) const {
    return [=](int64_t i, int64_t column, const float* from) { write(row(to, of_keys, i), column, load(from)); };
  }

  auto filler(float* to) const {
    return [=](int64_t i, int64_t column, const float* from) { store(to + i * columns_ + column, load(from)); };
  }

  // As floats, [rows, size_].
  const float* stage(Matrix matrix, bool of_keys, int which) const {
    float* to = panel(which);
    const int64_t size = size_;
    for (int64_t i = 0, rows = of_keys ? keys_.count : queries_.count; i < rows; ++i) {
      const T* from = row(matrix, of_keys, i);
      for (int64_t c = 0; c < size; c += kStep) {
        prefetch_step(from + c, p_.size);  // the next head, which this thread is likely to take
        store(to + i * size + c, read(from, c));
      }
    }
    return to;
  }

  // [keys, size_] → [size_, columns_], padded with zeros.
  const float* transposed(const float* from, int which) const {
    float* to = panel(which);
    for (int64_t j = 0; j < columns_; j += kLanes)
      for (int64_t c = 0; c < size_; c += kLanes) {
        Vec square[kLanes];
        MNMT_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = j + i < keys_.count ? vec(from + (j + i) * size_ + c) : Vec{};
        transpose(square);
        MNMT_UNROLL
        for (int i = 0; i < kLanes; ++i) put(to + (c + i) * columns_ + j, square[i]);
      }
    return to;
  }

  // [rows, depth] × [depth, width], four rows by one step at a time.
  template <class Emit>
  static void multiply(Strided a, const float* b, int64_t rows, int64_t depth, int64_t width, const Emit& emit) {
    for (int64_t i = 0; i < rows; i += 4) {
      const float* from[4];
      for (int r = 0; r < 4; ++r) from[r] = a.data + (i + r < rows ? i + r : i) * a.row;
      for (int64_t column = 0; column < width; column += kStep) {
        Pair sums[4] = {};
        for (int64_t c = 0; c < depth; ++c) {
          const Pair v = load(b + c * width + column);
          MNMT_UNROLL
          for (int r = 0; r < 4; ++r) {
            const float x = from[r][c * a.column];
            sums[r].first += x * v.first, sums[r].second += x * v.second;
          }
        }
        float results[4][kStep];
        MNMT_UNROLL
        for (int r = 0; r < 4; ++r) store(results[r], sums[r]);
        for (int r = 0; r < 4 && i + r < rows; ++r) emit(i + r, column, results[r]);
      }
    }
  }

  void probabilities(const float* q, const float* k, float* p) const {
    multiply({q, size_, 1}, transposed(k, 2), queries_.count, size_, columns_, filler(p));
    for (int64_t i = 0; i < queries_.count; ++i) softmax(p + i * columns_, visible(i));
  }

  int64_t visible(int64_t query) const { return p_.causal ? query + 1 : keys_.count; }

  // Of the first `count` scores. The others become 0.
  void softmax(float* scores, int64_t count) const {
    Vec top = splat(-FLT_MAX), sum = {};
    for (int64_t j = 0; j < columns_; j += kLanes) {
      const Vec v = lane_numbers() < int(count - j) ? vec(scores + j) * scale_ : splat(-INFINITY);
      put(scores + j, v), top = max(v, top);
    }
    const float most = lane_max(top);
    for (int64_t j = 0; j < columns_; j += kLanes) {
      const Vec v = exp(vec(scores + j) - most);
      put(scores + j, v), sum += v;
    }
    const float share = 1 / lane_sum(sum);
    for (int64_t j = 0; j < columns_; j += kLanes) put(scores + j, vec(scores + j) * share);
  }

  void one_query(int64_t i, Matrix out) const {
    float *q = panel(0), *p = table(0);
    const int64_t count = visible(i);
    for (int64_t c = 0; c < size_; c += kStep) store(q + c, read(row(p_.q, false, i), c));
    store(p + columns_ - kStep, Pair{});
    for (int64_t j = 0; j < count; ++j) {
      const T* key = row(p_.k, true, j);
      Vec sum = {};
      for (int64_t c = 0; c < size_; c += kStep) {
        const Pair x = load(q + c), y = read(key, c);
        sum += x.first * y.first + x.second * y.second;
      }
      p[j] = lane_sum(sum);
    }
    softmax(p, count);
    for (int64_t c = 0; c < size_; c += kStep) {
      Pair sum = {};
      for (int64_t j = 0; j < count; ++j) {
        const Pair v = read(row(p_.v, true, j), c);
        sum.first += p[j] * v.first, sum.second += p[j] * v.second;
      }
      write(row(out, false, i), c, sum);
    }
  }

  const Attention& p_;
  const Span queries_, keys_;
  const int64_t offset_, size_, columns_;
  const float scale_;
  const Scratch scratch_;
};

template <class T>
void attend(const Attention& problem, int64_t group, int64_t head, Matrix out, const AttentionGradients* gradients,
            Scratch scratch) {
  const Head<T> one(problem, group, head, scratch);
  gradients ? one.backward(*gradients) : one.forward(out);
}

AttendHead attend_head(Dtype dtype) {
  return dtype == Dtype::float32 ? attend<float> : dtype == Dtype::float16 ? attend<Half> : attend<BFloat>;
}
