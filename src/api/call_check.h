// Checks the tensors of one call, each alone and then against each other.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "api/message.h"
#include "turnout/tensor.h"

namespace turnout {

class TypeSet {
 public:
  constexpr TypeSet(std::initializer_list<DType> types) {
    for (const DType type : types) bits_ |= 1U << static_cast<unsigned>(type);
  }

  constexpr bool contains(DType type) const {
    const auto bit = static_cast<unsigned>(type);
    return bit < 32 && (bits_ >> bit & 1U) != 0;
  }

 private:
  unsigned bits_ = 0;
};

std::ostream& operator<<(std::ostream& text, TypeSet types);

inline constexpr TypeSet float_types = {DType::float32, DType::bfloat16, DType::float16};
inline constexpr TypeSet index_types = {DType::int32, DType::int64};

/// What a tensor must be. `axes` names its dimensions in a message, as in "[tokens, hidden]".
struct Expected {
  TypeSet types;
  std::initializer_list<int64_t> shape;
  const char* axes;
};

/// Throws unless lowest <= value <= highest.
inline void check_range(const char* name, int64_t value, int64_t lowest, int64_t highest,
                        const char* remedy = "") {
  if (value < lowest || value > highest) {
    fail(name, " is ", value, "; it must be from ", lowest, " to ", highest, remedy);
  }
}

/// The bytes from a tensor's first element to the end of its last: 0 if it has none, and -1 if a
/// size or stride is negative or the sum overflows.
int64_t extent_bytes(const TensorView& tensor);
bool has_no_gaps(const TensorView& tensor);

/// It keeps pointers to the tensors and names that it is given.
class CallCheck {
 public:
  /// Every tensor must be on `device`, where the argument called `anchor` is.
  CallCheck(const char* anchor, Device device) : anchor_(anchor), device_(device) {}

  void input(const char* name, const TensorView& tensor, const Expected& expected) {
    add(name, tensor, expected, false);
  }
  void optional_input(const char* name, const TensorView& tensor, const Expected& expected) {
    if (tensor.present()) input(name, tensor, expected);
  }
  void output(const char* name, const TensorView& tensor, const Expected& expected) {
    add(name, tensor, expected, true);
  }
  void memory(const char* name, const void* data, size_t bytes, bool written);
  void check_device(const char* name, Device device) const;

  /// Checks the workspace against `reported_bytes`, and returns it aligned for a back end.
  Resources lend(const Resources& resources, size_t reported_bytes);

  /// Call last. It errs only towards refusing. An output may be the very same elements as the input
  /// `in_place`.
  void check_overlaps(const TensorView* in_place = nullptr) const;

 private:
  struct Region {
    const char* name;
    const TensorView* tensor;  ///< Null for plain memory.
    uintptr_t begin;
    uintptr_t end;
    bool written;
  };
  static constexpr int max_regions = 32;  ///< A layer with every option has 26.

  void add(const char* name, const TensorView& tensor, const Expected& expected, bool written);

  const char* anchor_;
  Device device_;
  int count_ = 0;
  Region regions_[max_regions];
};

/// A back end's workspace size, plus room to align any address.
size_t with_alignment_slack(size_t bytes);

}  // namespace turnout
