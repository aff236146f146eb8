// turnout::view on torch's two kinds of tensor. Prints each failure.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/stable/tensor.h>
#include <turnout/torch.h>

#include <iostream>
#include <source_location>
#include <string_view>
#include <utility>

namespace {

using turnout::DType;
using Where = std::source_location;

int failures = 0;

void expect(bool holds, Where where = Where::current()) {
  if (holds) return;
  ++failures;
  std::cout << "line " << where.line() << " failed\n";
}

template <class Error>
bool refused(const at::Tensor& tensor, std::string_view words) {
  try {
    turnout::view(tensor);
    return false;
  } catch (const Error& error) {
    return std::string_view(error.what()).find(words) != std::string_view::npos;
  }
}

void check_layout() {
  const at::Tensor whole = at::empty({4, 6}, at::kBFloat16), part = whole.narrow(1, 2, 3).t();
  // A stable tensor owns its handle, which is the address of an at::Tensor.
  const torch::stable::Tensor stable(reinterpret_cast<AtenTensorHandle>(new at::Tensor(part)));
  for (const turnout::TensorView& view : {turnout::view(part), turnout::view(stable)}) {
    expect(view.data == whole.data_ptr<at::BFloat16>() + 2);
    expect(view.dtype == DType::bfloat16 && view.device == turnout::Device{} && view.rank == 2);
    expect(view.shape[0] == 3 && view.shape[1] == 4);
    expect(view.strides[0] == 1 && view.strides[1] == 6);
  }
  expect(!turnout::view(at::Tensor()).present());
  expect(turnout::view(at::empty({0, 8})).present());
}

void check_types() {
  for (const auto& [theirs, ours] : {std::pair(at::kFloat, DType::float32),
                                     {at::kBFloat16, DType::bfloat16},
                                     {at::kHalf, DType::float16},
                                     {at::kFloat8_e4m3fn, DType::float8_e4m3},
                                     {at::kChar, DType::int8},
                                     {at::kByte, DType::uint8},
                                     {at::kInt, DType::int32},
                                     {at::kLong, DType::int64}}) {
    expect(turnout::view(at::empty({1}, theirs)).dtype == ours);
  }
}

void check_refusals() {
  expect(refused<turnout::TypeError>(at::empty({1}, at::kDouble), "type Double; use Float"));
  expect(refused<turnout::ValueError>(at::empty({}), "0 dimensions"));
  expect(refused<turnout::ValueError>(at::empty({1, 1, 1, 1, 1}), "5 dimensions"));
  expect(refused<turnout::ValueError>(at::empty({1}, at::kMeta), "CPU or CUDA"));
}

}  // namespace

int main() {
  check_layout();
  check_types();
  check_refusals();
  return failures;
}
