// Serves the binding's functions over standard input and output, so that the Python tests can drive
// a build that Python cannot load. tests/support/runner.py is the other end, and has the messages.
#include <dlfcn.h>
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

namespace {

std::string error_kind;
std::string reply_text;

/// What tvm-ffi makes of Python's `bytes`.
struct Bytes {
  TVMFFIObject header;
  TVMFFIByteArray array;
};

/// A tensor that the binding has asked the tests' allocator for.
struct Allocated {
  TVMFFIObject header;
  DLTensor tensor;
};

void read_bytes(void* target, size_t size) {
  if (std::fread(target, 1, size, stdin) != size) std::exit(0);  // The tests are over.
}

int64_t read_word() {
  int64_t word = 0;
  read_bytes(&word, sizeof(word));
  return word;
}

std::string read_text() {
  std::string text(read_word(), '\0');
  read_bytes(text.data(), text.size());
  return text;
}

void write_word(int64_t word) { std::fwrite(&word, sizeof(word), 1, stdout); }

void write_bytes(const void* source, size_t size) {
  write_word(static_cast<int64_t>(size));
  std::fwrite(source, 1, size, stdout);
}

/// The memory of some tensors, as far from the start of a page as it is in the tests.
class Storage {
 public:
  Storage() {
    constexpr uintptr_t page = 4096;
    const auto address = static_cast<uintptr_t>(read_word());
    size_ = read_word();
    memory_.resize(size_ + page);
    data_ = memory_.data() + (address - reinterpret_cast<uintptr_t>(memory_.data())) % page;
    read_bytes(data_, size_);
  }

  char* data() const { return data_; }
  void send() const { write_bytes(data_, size_); }

 private:
  std::vector<char> memory_;
  char* data_;
  size_t size_;
};

class Call {
 public:
  static inline Call* current = nullptr;

  Call() : name_(read_text()) {
    for (int64_t left = read_word(); left > 0; --left) storages_.emplace_back();
    for (int64_t left = read_word(); left > 0; --left) arguments_.push_back(read_argument());
  }

  void answer() {
    const auto function =
        reinterpret_cast<TVMFFISafeCallType>(dlsym(RTLD_DEFAULT, ("__tvm_ffi_" + name_).c_str()));
    TVMFFIAny result = {};
    current = this;
    error_kind = function == nullptr ? "AttributeError" : "";
    reply_text = function == nullptr ? name_ : "";
    if (function != nullptr) {
      function(nullptr, arguments_.data(), static_cast<int32_t>(arguments_.size()), &result);
    }
    write_word(0);  // There will be no more requests for memory.
    write_bytes(error_kind.data(), error_kind.size());
    write_bytes(reply_text.data(), reply_text.size());
    write_word(result.type_index);
    write_word(result.v_int64);
    for (const Storage& storage : storages_) storage.send();
    std::fflush(stdout);
  }

  /// Its storage goes back with the others, so the tests see whether its guard bytes changed.
  TVMFFIObject* allocate(int64_t bytes, std::string_view role) {
    write_word(bytes);
    write_bytes(role.data(), role.size());
    std::fflush(stdout);
    storages_.emplace_back();
    return &allocated_.emplace_back(Allocated{{}, *static_cast<DLTensor*>(read_argument().v_ptr)})
                .header;
  }

 private:
  TVMFFIAny read_argument() {
    TVMFFIAny argument = {};
    argument.type_index = static_cast<int32_t>(read_word());
    if (argument.type_index == kTVMFFIRawStr) {
      argument.v_c_str = texts_.emplace_back(read_text()).c_str();
    } else if (argument.type_index == kTVMFFIBytes) {
      const std::string& data = texts_.emplace_back(read_text());
      argument.v_obj = &bytes_.emplace_back(Bytes{{}, {data.data(), data.size()}}).header;
    } else if (argument.type_index == kTVMFFIDLTensorPtr) {
      argument.v_ptr = &tensors_.emplace_back(read_tensor());
    } else {
      argument.v_int64 = read_word();
    }
    return argument;
  }

  DLTensor read_tensor() {
    DLTensor tensor = {};
    tensor.device = {kDLCPU, 0};
    tensor.data = storages_.at(read_word()).data();
    tensor.byte_offset = read_word();
    tensor.dtype = {static_cast<uint8_t>(read_word()), static_cast<uint8_t>(read_word()), 1};
    tensor.ndim = static_cast<int32_t>(read_word());
    std::vector<int64_t>& sizes = sizes_.emplace_back(2 * tensor.ndim);
    for (int64_t& size : sizes) size = read_word();
    tensor.shape = sizes.data();
    tensor.strides = sizes.data() + tensor.ndim;
    return tensor;
  }

  std::string name_;
  std::vector<TVMFFIAny> arguments_;
  // The arguments point into these.
  std::deque<Storage> storages_;
  std::deque<std::string> texts_;
  std::deque<Bytes> bytes_;
  std::deque<Allocated> allocated_;
  std::deque<DLTensor> tensors_;
  std::deque<std::vector<int64_t>> sizes_;
};

}  // namespace

// All that the binding needs of tvm-ffi's library.

void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message) {
  error_kind = kind;
  reply_text = message;
}

int TVMFFIStringFromByteArray(const TVMFFIByteArray* input, TVMFFIAny* out) {
  reply_text.assign(input->data, input->size);
  out->type_index = kTVMFFIRawStr;
  return 0;
}

TVMFFIStreamHandle TVMFFIEnvGetStream(int32_t, int32_t) { return nullptr; }

DLPackManagedTensorAllocator TVMFFIEnvGetDLPackManagedTensorAllocator() { return nullptr; }

/// The only function that the binding calls is the allocator's hook.
int TVMFFIFunctionCall(TVMFFIObjectHandle, TVMFFIAny* arguments, int32_t, TVMFFIAny* result) {
  result->v_obj = Call::current->allocate(arguments[0].v_int64, arguments[2].v_c_str);
  return 0;
}

int TVMFFIObjectDecRef(TVMFFIObjectHandle) { return 0; }

int main() {
  while (true) Call().answer();
}
