// Tensor views: making them, their extents and overlaps, and the checks of one call.
#include "api/call_check.h"

#include <algorithm>
#include <cassert>

#include "core/backend.h"
#include "core/portable.h"

namespace turnout {
namespace {

/// With addresses taken modulo `period_bytes`, the width of the window that holds every element.
int64_t window_bytes(const TensorView& tensor, int64_t period_bytes) {
  const int64_t size = element_bytes(tensor.dtype);
  int64_t width = size;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] > 1) {
      width += (tensor.shape[axis] - 1) * (tensor.strides[axis] * size % period_bytes);
    }
  }
  return width;
}

/// For tensors whose extents meet: whether they provably take turns, as the left and right columns
/// of one matrix do. Tries each stride of `first` as the period.
bool take_turns(const TensorView& first, const TensorView& second) {
  const int64_t distance =
      reinterpret_cast<intptr_t>(second.data) - reinterpret_cast<intptr_t>(first.data);
  for (int axis = 0; axis < first.rank; ++axis) {
    if (first.shape[axis] == 1 || first.strides[axis] == 0) continue;
    const int64_t period = first.strides[axis] * element_bytes(first.dtype);
    const int64_t start = (distance % period + period) % period;
    if (window_bytes(first, period) <= start && window_bytes(second, period) <= period - start) {
      return true;
    }
  }
  return false;
}

/// For a tensor that has elements: whether two of them may have the same address.
bool overlaps_itself(const TensorView& tensor) {
  // Each stride must step over everything that the smaller strides reach.
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    int64_t reach = 0;
    for (int other = 0; other < tensor.rank; ++other) {
      if (other != axis && tensor.strides[other] <= tensor.strides[axis]) {
        reach += (tensor.shape[other] - 1) * tensor.strides[other];
      }
    }
    if (tensor.strides[axis] <= reach) return true;
  }
  return false;
}

bool same_elements(const TensorView& first, const TensorView& second) {
  if (first.data != second.data || first.dtype != second.dtype || first.rank != second.rank) {
    return false;
  }
  for (int axis = 0; axis < first.rank; ++axis) {
    if (first.shape[axis] != second.shape[axis]) return false;
    if (first.shape[axis] != 1 && first.strides[axis] != second.strides[axis]) return false;
  }
  return true;
}

void check_form(const char* name, const TensorView& tensor, const Expected& expected) {
  const Sizes shape = {expected.shape};
  if (!tensor.present()) {
    fail(name, " is missing; pass a tensor of ", expected.types, ", ", expected.axes, " = ", shape);
  }
  if (tensor.rank < 0 || tensor.rank > TensorView::max_rank) {
    fail(name, " has rank ", tensor.rank, "; it must be ", expected.axes, " = ", shape);
  }
  if (!expected.types.contains(tensor.dtype)) {
    fail<TypeError>(name, " has type ", tensor.dtype, "; it must be ", expected.types);
  }
  const auto fits = [](int64_t size, int64_t wanted) {
    return size == wanted || wanted == any_size;
  };
  if (!std::ranges::equal(shape_of(tensor).values, expected.shape, fits)) {
    fail(name, " has shape ", shape_of(tensor), "; it must be ", expected.axes, " = ", shape);
  }
}

}  // namespace

int64_t extent_bytes(const TensorView& tensor) {
  int64_t elements = 1;
  bool empty = false;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] < 0 || tensor.strides[axis] < 0) return -1;
    empty |= tensor.shape[axis] == 0;
    int64_t step = 0;
    if (__builtin_mul_overflow(tensor.shape[axis] - 1, tensor.strides[axis], &step) ||
        __builtin_add_overflow(elements, step, &elements)) {
      return -1;
    }
  }
  if (empty) return 0;
  int64_t bytes = 0;
  return __builtin_mul_overflow(elements, element_bytes(tensor.dtype), &bytes) ? -1 : bytes;
}

bool has_no_gaps(const TensorView& tensor) {
  if (extent_bytes(tensor) == 0) return true;
  int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != stride) return false;
    stride *= tensor.shape[axis];
  }
  return true;
}

std::ostream& operator<<(std::ostream& text, TypeSet types) {
  const char* separator = "";
  for (int code = 0; code <= static_cast<int>(DType::int64); ++code) {
    if (!types.contains(static_cast<DType>(code))) continue;
    text << separator << static_cast<DType>(code);
    separator = " or ";
  }
  return text;
}

void CallCheck::check_device(const char* name, Device device) const {
  if (device != device_) {
    fail(name, " is on ", device, ", but ", anchor_, " is on ", device_,
         "; move everything to one device");
  }
}

void CallCheck::add(const char* name, const TensorView& tensor, const Expected& expected,
                    bool written) {
  check_form(name, tensor, expected);
  check_device(name, tensor.device);
  const int64_t bytes = extent_bytes(tensor);
  if (bytes < 0) {
    fail(name, " has shape ", shape_of(tensor), " and strides ", strides_of(tensor),
         "; none may be negative, and its extent must fit in 63 bits");
  }
  if (bytes == 0) return;
  if (written && overlaps_itself(tensor)) {
    fail(name, " has shape ", shape_of(tensor), " and strides ", strides_of(tensor),
         ", so its elements may overlap; give an output memory for each element");
  }
  memory(name, tensor.data, static_cast<size_t>(bytes), written);
  regions_[count_ - 1].tensor = &tensor;
  if (regions_[count_ - 1].begin & static_cast<uintptr_t>(element_bytes(tensor.dtype) - 1)) {
    fail(name, " starts at ", tensor.data, "; ", tensor.dtype, " must be aligned to ",
         element_bytes(tensor.dtype), " bytes, so copy it");
  }
}

void CallCheck::memory(const char* name, const void* data, size_t bytes, bool written) {
  if (data == nullptr) fail(name, " has a null pointer; point it at ", bytes, " bytes");
  assert(count_ < max_regions);
  const auto begin = reinterpret_cast<uintptr_t>(data);
  regions_[count_++] = {name, nullptr, begin, begin + bytes, written};
}

Resources CallCheck::lend(const Resources& resources, size_t reported_bytes) {
  if (resources.threads < 0) {
    fail("threads is ", resources.threads, "; use a positive number, or 0 for OpenMP's setting");
  }
  Resources lent = {.stream = resources.stream, .threads = resources.threads};
  if (reported_bytes == 0) return lent;
  if (resources.workspace_bytes < reported_bytes) {
    fail("workspace has ", resources.workspace_bytes, " bytes; this call needs ", reported_bytes,
         ", so pass at least that many");
  }
  memory("workspace", resources.workspace, reported_bytes, true);
  const auto address = reinterpret_cast<uintptr_t>(resources.workspace);
  const size_t skipped = round_up<uintptr_t>(address, workspace_alignment) - address;
  lent.workspace = static_cast<std::byte*>(resources.workspace) + skipped;
  lent.workspace_bytes = reported_bytes - skipped;
  return lent;
}

void CallCheck::check_overlaps(const TensorView* in_place) const {
  const std::span regions(regions_, static_cast<size_t>(count_));
  for (const Region& written : regions) {
    if (!written.written) continue;
    for (const Region& other : regions) {
      if (&other == &written || other.end <= written.begin || written.end <= other.begin) continue;
      if (written.tensor != nullptr && other.tensor != nullptr) {
        if (other.tensor == in_place && same_elements(*written.tensor, *in_place)) continue;
        if (take_turns(*written.tensor, *other.tensor)) continue;
        if (take_turns(*other.tensor, *written.tensor)) continue;
      }
      fail(written.name, " overlaps ", other.name, " in memory; give ", written.name,
           " memory of its own");
    }
  }
}

size_t with_alignment_slack(size_t bytes) {
  return bytes == 0 ? 0 : bytes + workspace_alignment - 1;
}

TensorView view(const void* data, DType dtype, std::initializer_list<int64_t> shape,
                Device device) {
  check_range("the rank of shape", std::ssize(shape), 1, TensorView::max_rank);
  TensorView tensor = {.data = const_cast<void*>(data),
                       .dtype = dtype,
                       .device = device,
                       .rank = static_cast<int32_t>(shape.size())};
  std::ranges::copy(shape, tensor.shape);
  int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.strides[axis] = stride;
    if (tensor.shape[axis] < 0 || __builtin_mul_overflow(stride, tensor.shape[axis], &stride)) {
      fail("shape has the size ", tensor.shape[axis], " on axis ", axis,
           "; no size may be negative, and their product must fit in 63 bits");
    }
  }
  return tensor;
}

}  // namespace turnout
