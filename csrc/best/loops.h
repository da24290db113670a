// A row's k best and its log-sum-exp. Included inside an instruction set's namespace, after steps.h.

inline float best(const float* row, int64_t count, int64_t apart, int k, float* values, int64_t* columns) {
  for (int i = 0; i < k; ++i) values[i] = -INFINITY, columns[i] = 0;
  for (int64_t start = 0; start < count; start += kStep) {
    const Pair v = load_step(row, start, count, -INFINITY);
    if (!(lane_max(max(v.first, v.second)) > values[k - 1])) continue;
    for (int64_t j = start; j < start + kStep && j < count; ++j) {
      if (!(row[j] > values[k - 1]) || j == apart) continue;
      int place = k - 1;
      for (; place && row[j] > values[place - 1]; --place)
        values[place] = values[place - 1], columns[place] = columns[place - 1];
      values[place] = row[j], columns[place] = j;
    }
  }
  const float most = row[apart] > values[0] ? row[apart] : values[0];
  double total = 0;
  for (int64_t start = 0; start < count;) {
    Pair sum = {};  // of few enough terms that a float holds it to its last bits
    for (int step = 0; step < 32 && start < count; ++step, start += kStep) {
      const Pair v = load_step(row, start, count, -INFINITY);
      sum.first += exp(v.first - most), sum.second += exp(v.second - most);
    }
    total += lane_sum(sum.first + sum.second);
  }
  const float log_sum = __builtin_log(total);
  for (int i = 0; i < k; ++i) values[i] = (values[i] - most) - log_sum;
  return (row[apart] - most) - log_sum;
}

BestOfRow best_of_row() { return best; }
