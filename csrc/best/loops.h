// A row's k best and its log-sum-exp. Included inside an instruction set's namespace, after steps.h.

// Puts the choice in its place among the k, after any that it equals, and drops the last.
inline void insert_choice(Choice choice, int k, Choice* best) {
  int place = k - 1;
  for (; place > 0 && choice.value > best[place - 1].value; --place) best[place] = best[place - 1];
  best[place] = choice;
}

// A number that at least `wanted` of the row's logits reach, and as a rule few more. It is the `wanted`-th largest of
// the lanes' own maxima, over rounds of kSteps steps, which takes no branch to find.
template <int kSteps>
inline float floor_of_best(const float* row, int64_t count, int wanted) {
  Pair tops[kSteps];
  for (Pair& top : tops) top = {splat(-INFINITY), splat(-INFINITY)};
  for (int64_t start = 0; start < count; start += kSteps * kStep) {
    MNMT_UNROLL
    for (int i = 0; i < kSteps; ++i) {
      const Pair v = load_step(row, start + i * kStep, count, -INFINITY);
      tops[i] = {max(v.first, tops[i].first), max(v.second, tops[i].second)};
    }
  }
  float maxima[kSteps * kStep];
  for (int i = 0; i < kSteps; ++i) store(maxima + i * kStep, tops[i]);
  Vec floor = splat(-INFINITY);
  for (const Pair& top : tops) {
    Ints first_rank = {};  // for each lane, how many maxima reach its own
    Ints second_rank = {};
    for (float other : maxima) {
      first_rank = other >= top.first ? first_rank + 1 : first_rank;
      second_rank = other >= top.second ? second_rank + 1 : second_rank;
    }
    const Vec first = first_rank >= wanted ? top.first : splat(-INFINITY);
    const Vec second = second_rank >= wanted ? top.second : splat(-INFINITY);
    floor = max(max(first, second), floor);
  }
  return lane_max(floor);
}

inline void find_best(const float* row, int64_t count, int64_t apart, int k, Choice* best) {
  for (int i = 0; i < k; ++i) best[i] = {-INFINITY, 0};
  constexpr int kManySteps = 96 / kStep;
  const int wanted = k + 1;  // one of them may be `apart`
  float floor = wanted <= kStep ? floor_of_best<1>(row, count, wanted) : floor_of_best<kManySteps>(row, count, wanted);
  for (int64_t start = 0; start < count; start += 2 * kStep) {
    const int64_t end = start + 2 * kStep < count ? start + 2 * kStep : count;
    if (end - start == 2 * kStep) {
      const Pair a = load(row + start);
      const Pair b = load(row + start + kStep);
      if (lane_max(max(max(a.first, a.second), max(b.first, b.second))) < floor) continue;
    }
    for (int64_t column = start; column < end; ++column) {
      const float value = row[column];
      if (value >= floor && value > best[k - 1].value && column != apart) insert_choice({value, column}, k, best);
    }
    if (best[k - 1].value > floor) floor = best[k - 1].value;
  }
}

// log Σ exp(logit - most)
inline float log_sum_of(const float* row, int64_t count, float most) {
  constexpr int kStepsInFloat = 32;  // few enough terms that a float holds their sum to its last bits
  double total = 0;
  for (int64_t start = 0; start < count;) {
    Pair sum = {};
    for (int step = 0; step < kStepsInFloat && start < count; ++step, start += kStep) {
      const Pair v = load_step(row, start, count, -INFINITY);
      sum.first += exp(v.first - most);
      sum.second += exp(v.second - most);
    }
    total += lane_sum(sum.first + sum.second);
  }
  return __builtin_log(total);
}

inline Normalizer best_and_normalizer(const float* row, int64_t count, int64_t apart, int k, Choice* best) {
  find_best(row, count, apart, k, best);
  const float most = row[apart] > best[0].value ? row[apart] : best[0].value;
  return {most, log_sum_of(row, count, most)};
}

BestOfRow best_of_row() { return best_and_normalizer; }
