// Exports a function to Python through tvm-ffi, which releases the GIL around it and supplies
// torch's current stream.
#pragma once

#include <tvm/ffi/c_api.h>

#include <new>
#include <string>
#include <type_traits>

#include "ffi/reader.h"
#include "turnout/error.h"

namespace turnout::ffi {

inline int raise(const char* python_type, const std::exception& error) {
  TVMFFIErrorSetRaisedFromCStr(python_type, error.what());
  return -1;
}

template <class Result>
int call(Result (*function)(Reader&), Reader read, TVMFFIAny* result) noexcept {
  try {
    if constexpr (std::is_void_v<Result>) {
      function(read);
    } else if constexpr (std::is_integral_v<Result>) {
      result->v_int64 = static_cast<int64_t>(function(read));
      result->type_index = kTVMFFIInt;
    } else {
      const std::string text = function(read);
      const TVMFFIByteArray bytes = {text.data(), text.size()};
      return TVMFFIStringFromByteArray(&bytes, result);
    }
    return 0;
  } catch (const ValueError& error) {
    return raise("ValueError", error);
  } catch (const TypeError& error) {
    return raise("TypeError", error);
  } catch (const OutOfMemory& error) {
    return raise("turnout.OutOfMemory", error);
  } catch (const PythonError&) {
    return -1;
  } catch (const std::bad_alloc& error) {
    return raise("MemoryError", error);
  } catch (const std::exception& error) {
    return raise("RuntimeError", error);
  }
}

/// Exports a function to Python. Its body follows, and takes its arguments from `read`.
#define TURNOUT_BIND(Result, name)                                                              \
  static Result name(Reader&);                                                                  \
  extern "C" TURNOUT_API int __tvm_ffi_##name(void*, const TVMFFIAny* arguments, int32_t count, \
                                              TVMFFIAny* result) {                              \
    return call(name, Reader({arguments, static_cast<size_t>(count)}), result);                 \
  }                                                                                             \
  static Result name([[maybe_unused]] Reader& read)

}  // namespace turnout::ffi
