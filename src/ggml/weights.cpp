#include "ggml/weights.h"

#include <ggml-backend-impl.h>
#include <strings.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <mutex>
#include <optional>
#include <set>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "core/formats.h"
#include "core/limits.h"

namespace turnout::ggml {
namespace {

/// By name, since ggml's numbers and its list of types change.
std::optional<Format> format_of(ggml_type type) {
  static const auto formats = [] {
    std::vector<std::optional<Format>> found(GGML_TYPE_COUNT);
    for (size_t each = 0; each < found.size(); ++each) {
      const ggml_type_traits& traits = *ggml_get_type_traits(static_cast<ggml_type>(each));
      for (int number = 0; number < format_count; ++number) {
        const GgufBlock block = format_info(Format{number}).gguf;
        if (block.present() && traits.blck_size == block.inputs &&
            traits.type_size == static_cast<size_t>(block.bytes) &&
            strcasecmp(traits.type_name, block.type) == 0) {
          found[each] = Format{number};
        }
      }
    }
    return found;
  }();
  return formats[type];
}

size_t part_bytes(const PackedWeight& part) {
  return packed_expert_bytes(part) * static_cast<size_t>(part.spec.experts);
}

/// One part of the tensor, where `blocks` has all of it as the file does.
WeightView view_of(const ggml_tensor& tensor, const WeightSpec& spec, int part,
                   const void* blocks) {
  const auto row_bytes = static_cast<int64_t>(tensor.nb[1]);
  const auto* first = static_cast<const std::byte*>(blocks) + part * spec.out_features * row_bytes;
  TensorView codes = view(first, DType::uint8, {spec.experts, spec.out_features, row_bytes});
  codes.strides[0] = static_cast<int64_t>(tensor.nb[2]);
  return {spec, codes};
}

void pack_tensor(const ggml_tensor& tensor, const void* blocks) {
  for (int part = 0; part < part_count(tensor); ++part) {
    const PackedWeight packed = packed_part(tensor, part);
    place_experts(packed);
    prepack(packed, view_of(tensor, packed.spec, part, blocks));
  }
}

void unpack_tensor(void* blocks, const ggml_tensor& tensor) {
  for (int part = 0; part < part_count(tensor); ++part) {
    const PackedWeight packed = packed_part(tensor, part);
    unpack(view_of(tensor, packed.spec, part, blocks), nullptr, packed);
  }
}

/// llama.cpp keeps its file mapped, and the process would then hold each weight twice. Pages of a
/// read-only shared mapping come back if they are read again, so only those are given up.
void release_mapped_pages(const void* data, size_t size) {
  const auto start = reinterpret_cast<uintptr_t>(data);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    uintptr_t first = 0;
    uintptr_t end = 0;
    char dash = 0;
    std::string access;
    std::istringstream(line) >> std::hex >> first >> dash >> end >> access;
    if (access != "r--s" || start < first || start + size > end) continue;
    const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
    madvise(reinterpret_cast<void*>(start / page * page), size + start % page, MADV_DONTNEED);
    return;
  }
}

const ggml_tensor& root_of(const ggml_tensor& tensor) {
  return tensor.view_src != nullptr ? *tensor.view_src : tensor;
}

void set_tensor(ggml_backend_buffer_t, ggml_tensor* tensor, const void* data, size_t offset,
                size_t size) {
  const ggml_tensor& root = root_of(*tensor);
  if (!can_pack(root)) {
    std::memcpy(static_cast<std::byte*>(tensor->data) + offset, data, size);
  } else if (size == ggml_nbytes(&root)) {
    pack_tensor(root, data);
    release_mapped_pages(data, size);
  } else {
    std::vector<std::byte> blocks(ggml_nbytes(&root));
    unpack_tensor(blocks.data(), root);
    std::memcpy(blocks.data() + tensor->view_offs + offset, data, size);
    pack_tensor(root, blocks.data());
  }
}

void get_tensor(ggml_backend_buffer_t, const ggml_tensor* tensor, void* data, size_t offset,
                size_t size) {
  const ggml_tensor& root = root_of(*tensor);
  if (!can_pack(root)) {
    std::memcpy(data, static_cast<const std::byte*>(tensor->data) + offset, size);
  } else if (size == ggml_nbytes(&root)) {
    unpack_tensor(data, root);
  } else {
    std::vector<std::byte> blocks(ggml_nbytes(&root));
    unpack_tensor(blocks.data(), root);
    std::memcpy(data, blocks.data() + tensor->view_offs + offset, size);
  }
}

void memset_tensor(ggml_backend_buffer_t buffer, ggml_tensor* tensor, uint8_t value, size_t offset,
                   size_t size) {
  set_tensor(buffer, tensor, std::vector<uint8_t>(size, value).data(), offset, size);
}

std::mutex buffers_mutex;
std::set<ggml_backend_buffer_t> buffers;

void free_buffer(ggml_backend_buffer_t buffer) {
  munmap(buffer->context, buffer->size);
  const std::lock_guard lock(buffers_mutex);
  buffers.erase(buffer);
}

ggml_backend_buffer_t allocate_buffer(ggml_backend_buffer_type_t type, size_t size) {
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  madvise(memory, size, MADV_HUGEPAGE);  // Most matrices are too small to ask for their own.
  ggml_backend_buffer_i functions = {};
  functions.free_buffer = free_buffer;
  functions.get_base = [](ggml_backend_buffer_t buffer) { return buffer->context; };
  functions.memset_tensor = memset_tensor;
  functions.set_tensor = set_tensor;
  functions.get_tensor = get_tensor;
  functions.clear = [](ggml_backend_buffer_t buffer, uint8_t value) {
    std::memset(buffer->context, value, buffer->size);
  };
  const std::lock_guard lock(buffers_mutex);
  return *buffers.insert(ggml_backend_buffer_init(type, functions, memory, size)).first;
}

size_t allocated_bytes(ggml_backend_buffer_type_t, const ggml_tensor* tensor) {
  if (!can_pack(*tensor)) return ggml_nbytes(tensor);
  return part_bytes(packed_part(*tensor, 0)) * static_cast<size_t>(part_count(*tensor));
}

}  // namespace

ggml_backend_buffer_type_t buffer_type(ggml_backend_dev_t device) {
  static ggml_backend_buffer_type type = [device] {
    ggml_backend_buffer_type made = {};
    made.iface.get_name = [](ggml_backend_buffer_type_t) { return "Turnout"; };
    made.iface.alloc_buffer = allocate_buffer;
    made.iface.get_alignment = [](ggml_backend_buffer_type_t) { return packed_alignment; };
    made.iface.get_alloc_size = allocated_bytes;
    made.device = device;
    return made;
  }();
  return &type;
}

bool is_ours(ggml_backend_buffer_type_t type) {
  return type->iface.alloc_buffer == allocate_buffer;
}

bool holds_weights() {
  const std::lock_guard lock(buffers_mutex);
  return std::ranges::any_of(buffers, [](ggml_backend_buffer_t buffer) {
    return ggml_backend_buffer_get_usage(buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
  });
}

bool can_pack(const ggml_tensor& tensor) {
  const auto fits = [](int64_t size, int64_t limit) { return size >= 1 && size <= limit; };
  return format_of(tensor.type) && tensor.op == GGML_OP_NONE && tensor.view_src == nullptr &&
         ggml_is_contiguous(&tensor) && fits(tensor.ne[0], limits::features) &&
         fits(tensor.ne[1], limits::features) && fits(tensor.ne[2], limits::experts) &&
         tensor.ne[3] == 1;
}

int part_count(const ggml_tensor& tensor) {
  const bool is_merged = std::string_view(tensor.name).ends_with("ffn_gate_up_exps.weight");
  return is_merged && tensor.ne[1] % 2 == 0 ? 2 : 1;
}

PackedWeight packed_part(const ggml_tensor& tensor, int part) {
  PackedWeight weight = {.spec = {format_of(tensor.type).value_or(Format::float32), tensor.ne[2],
                                  tensor.ne[1] / part_count(tensor), tensor.ne[0]},
                         .compute = Compute::int8_group,
                         .data = tensor.data};
  if (part != 0) weight.data = static_cast<std::byte*>(tensor.data) + part_bytes(weight);
  return weight;
}

}  // namespace turnout::ggml
