// On a NUMA machine each node keeps a range of a weight's experts, and its threads take those
// first.
#pragma once

#include <cstdint>

namespace turnout::cpu {

class Nodes {
 public:
  static constexpr int most = 16;

  /// The nodes that this process runs on, or as many as `tuning()` pretends. There is one if the
  /// process has a memory policy, as numactl sets it, or may not set any.
  Nodes();

  int count() const { return count_; }
  int of_expert(int64_t expert, int64_t experts) const {
    return static_cast<int>(expert * count_ / experts);
  }
  /// Where the calling thread runs now.
  int of_thread() const;

 private:
  int count_;
  bool is_pretended_;
};

}  // namespace turnout::cpu
