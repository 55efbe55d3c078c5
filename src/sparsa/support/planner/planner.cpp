// Cuts a mask into tiles, in two calls: `plan_tiles` gives the sizes, and `write_tiles` fills arrays of those sizes.
#include <new>

#include "tile_row.h"

namespace sparsa::planner {

constexpr int64_t kRowsPerTask = 8;  // tile rows
constexpr int64_t kRowsPerThread = 4096;  // matrix rows; fewer are not worth waking a thread for

struct Request {
  Problem problem;
  Reader rule;  // an AllOf, without its code
  int64_t threads;
};

struct Sizes {
  void* plan;
  int64_t entries, tiles, bitmaps;
};

class Plan {
 public:
  explicit Plan(Request request) : problem_(request.problem), pool_(problem_.height * problem_.row_words()) {
    const Combination rest(kAllOf, request.rule);
    if (problem_.pattern.row_offsets) problem_.pattern.check(problem_.rows, problem_.columns);
    entries_ = 1;
    for (const int64_t entries : {rest.entries, problem_.span_entries, problem_.pattern.entries}) {
      require(entries == 1 || entries == request.rule.entries);
      entries_ = std::max(entries_, entries);
    }
    find_tiles(rest, request.threads);
    number_bitmaps();
  }

  Sizes sizes() { return {this, entries_, offsets_.back(), int64_t(pool_.bitmaps.size())}; }

  // Writes `copies` of the tiles, one after another.
  void write(int64_t copies, int32_t* offsets, int32_t* columns, int32_t* kinds, uint32_t* bitmaps) const {
    *offsets++ = 0;
    for (int64_t copy = 0; copy < copies; ++copy) {
      for (size_t row = 1; row < offsets_.size(); ++row) *offsets++ = copy * offsets_.back() + offsets_[row];
      for (const Task& task : tasks_)
        for (const Run& run : task.runs)
          for (int32_t n = 0; n < run.count; ++n) *columns++ = run.first + n, *kinds++ = run.kind;
    }
    const int64_t size = problem_.height * problem_.row_words();
    for (const auto& bitmap : pool_.bitmaps) bitmaps = std::copy_n(bitmap.words, size, bitmaps);
  }

 private:
  struct Task {
    std::vector<Run> runs;
    size_t worker;
  };

  void find_tiles(const Combination& rest, int64_t most_threads) {
    const int64_t per_entry = ceil_div(problem_.rows, problem_.height), tile_rows = entries_ * per_entry;
    offsets_.resize(tile_rows + 1), tasks_.resize(ceil_div(tile_rows, kRowsPerTask));
    const bool is_plain = rest.parts.empty() && !problem_.pattern.row_offsets;
    const int64_t work = entries_ * problem_.rows / (is_plain ? 16 : 1) / kRowsPerThread;
    const int64_t threads = std::max<int64_t>(std::min(work, most_threads), 1);
    for (int64_t n = 0; n < threads; ++n) workers_.emplace_back(new TileRow(problem_, rest));
    int64_t next_task = 0;
    bool failed = false;
    const auto work_on = [&](size_t worker) {
      try {
        for (size_t task; (task = __atomic_fetch_add(&next_task, 1, __ATOMIC_RELAXED)) < tasks_.size();) {
          std::vector<Run> runs;
          for (int64_t row = task * kRowsPerTask; row < std::min<int64_t>((task + 1) * kRowsPerTask, tile_rows); ++row)
            offsets_[row + 1] = workers_[worker]->plan(row / per_entry, row % per_entry, runs);
          tasks_[task] = {{runs.begin(), runs.end()}, worker};
        }
      } catch (const std::bad_alloc&) {
        __atomic_store_n(&failed, true, __ATOMIC_RELAXED);
      }
    };
#pragma omp parallel for num_threads(threads) if (threads > 1)
    for (int64_t worker = 0; worker < threads; ++worker) work_on(worker);
    if (failed) throw std::bad_alloc();
    for (int64_t row = 0; row < tile_rows; ++row) offsets_[row + 1] += offsets_[row];
  }

  // In the order of first use, so that the result is the same for any number of threads.
  void number_bitmaps() {
    std::vector<std::vector<int32_t>> numbers;
    for (const auto& worker : workers_) numbers.emplace_back(worker->pool.bitmaps.size(), -1);
    for (Task& task : tasks_)
      for (Run& run : task.runs) {
        if (run.kind < 0) continue;
        int32_t& number = numbers[task.worker][run.kind];
        if (number < 0) number = pool_.adopt(workers_[task.worker]->pool.bitmaps[run.kind]);
        run.kind = number;
      }
  }

  Problem problem_;
  BitmapPool pool_;
  int64_t entries_;  // that differ
  std::vector<int64_t> offsets_;
  std::vector<Task> tasks_;
  std::vector<std::unique_ptr<TileRow>> workers_;  // They own the bitmaps.
};

// Returns 1 if there is no memory, and 2 if the mask is invalid. Otherwise `free_plan` must follow.
extern "C" int plan_tiles(const Request* request, Sizes* sizes) {
  try {
    *sizes = (new Plan(*request))->sizes();
    return 0;
  } catch (const std::bad_alloc&) {
    return 1;
  } catch (const std::invalid_argument&) {
    return 2;
  }
}

extern "C" int write_tiles(Plan* plan, int64_t copies, int32_t* offsets, int32_t* columns, int32_t* kinds,
                           uint32_t* bitmaps) {
  plan->write(copies, offsets, columns, kinds, bitmaps);
  return 0;
}

extern "C" int free_plan(Plan* plan) {
  delete plan;
  return 0;
}

}  // namespace sparsa::planner
