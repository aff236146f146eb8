#include "api/call_check.h"

#include <algorithm>
#include <cassert>

#include "api/overlap.h"
#include "core/backend.h"
#include "core/portable.h"

namespace turnout {
namespace {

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

void CallCheck::input(const char* name, const TensorView& tensor, const Expected& expected) {
  add(name, tensor, expected, false);
}

void CallCheck::output(const char* name, const TensorView& tensor, const Expected& expected) {
  add(name, tensor, expected, true);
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
        if (interleaved(*written.tensor, *other.tensor)) continue;
      }
      fail(written.name, " overlaps ", other.name, " in memory; give ", written.name,
           " memory of its own");
    }
  }
}

size_t with_alignment_slack(size_t bytes) {
  return bytes == 0 ? 0 : bytes + workspace_alignment - 1;
}

}  // namespace turnout
