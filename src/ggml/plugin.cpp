// The entry point that ggml calls for GGML_BACKEND_PATH, and the device that it registers.
#include <ggml-backend-impl.h>
#include <ggml-impl.h>

#include <algorithm>
#include <exception>
#include <string>
#include <string_view>
#include <utility>

#include "ggml/graph.h"
#include "ggml/weights.h"
#include "turnout/export.h"
#include "turnout/info.h"

namespace turnout::ggml {
namespace {

constexpr const char* name = "Turnout";

ggml_backend_reg_t registry();
ggml_backend_dev_t device();

GraphRunner& runner_of(ggml_backend_t backend) {
  return *static_cast<GraphRunner*>(backend->context);
}

ggml_status compute(ggml_backend_t backend, ggml_cgraph* graph) {
  try {
    return runner_of(backend).run(*graph);
  } catch (const std::exception& error) {
    GGML_LOG_ERROR("Turnout: %s\n", error.what());
    return GGML_STATUS_FAILED;
  }
}

/// ggml asks a device for one type of buffer, for weights and for activations. So once the weights
/// are in ours, a back end names this device as its own, which leaves activations where the CPU's
/// back end has them and spares copying them there and back.
ggml_backend_dev_t device_for_activations() {
  static ggml_backend_device sharing = [] {
    ggml_backend_device made = *device();
    made.iface.get_buffer_type = [](ggml_backend_dev_t) { return ggml_backend_cpu_buffer_type(); };
    return made;
  }();
  return holds_weights() ? &sharing : device();
}

ggml_backend_t new_backend(ggml_backend_dev_t, const char*) {
  static ggml_guid guid = {'T',  'u',  'r',  'n',  'o',  'u',  't',  0x5c,
                           0x1e, 0x93, 0x07, 0xd4, 0x6b, 0xa8, 0x32, 0xf1};
  ggml_backend made = {};
  made.guid = &guid;
  made.iface.get_name = [](ggml_backend_t) { return name; };
  made.iface.free = [](ggml_backend_t backend) {
    delete &runner_of(backend);
    delete backend;
  };
  made.iface.graph_compute = compute;
  made.device = device_for_activations();
  try {
    made.context = new GraphRunner;
    return new ggml_backend(made);
  } catch (const std::exception& error) {
    GGML_LOG_ERROR("Turnout: %s\n", error.what());
    return nullptr;
  }
}

const char* description(ggml_backend_dev_t) {
  static const std::string text = describe({});
  return text.c_str();
}

ggml_backend_dev_t device() {
  static ggml_backend_device only = [] {
    ggml_backend_device made = {};
    ggml_backend_device_i& functions = made.iface;
    functions.get_name = [](ggml_backend_dev_t) { return name; };
    functions.get_description = description;
    functions.get_memory = [](ggml_backend_dev_t, size_t* free, size_t* total) {
      *free = *total = 0;
    };
    functions.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; };
    functions.get_props = [](ggml_backend_dev_t self, ggml_backend_dev_props* properties) {
      *properties = {};
      properties->name = name;
      properties->description = description(self);
      properties->type = GGML_BACKEND_DEVICE_TYPE_ACCEL;
    };
    functions.init_backend = new_backend;
    functions.get_buffer_type = [](ggml_backend_dev_t) { return buffer_type(device()); };
    functions.supports_op = [](ggml_backend_dev_t, const ggml_tensor* node) {
      return is_supported(*node);
    };
    functions.supports_buft = [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) {
      return is_ours(type) || ggml_backend_buft_is_host(type);
    };
    made.reg = registry();
    return made;
  }();
  return &only;
}

/// A GPU takes prompts only from weights that lie in the CPU's back end, as the file has them.
bool has_gpu() {
  for (size_t index = 0; index < ggml_backend_dev_count(); ++index) {
    const auto type = ggml_backend_dev_type(ggml_backend_dev_get(index));
    if (type != GGML_BACKEND_DEVICE_TYPE_CPU && type != GGML_BACKEND_DEVICE_TYPE_ACCEL) return true;
  }
  return false;
}

void set_threads(ggml_backend_t backend, int threads) { runner_of(backend).set_threads(threads); }

ggml_backend_reg_t registry() {
  static ggml_backend_reg only = [] {
    ggml_backend_reg made = {};
    made.api_version = GGML_BACKEND_API_VERSION;
    made.iface.get_name = [](ggml_backend_reg_t) { return name; };
    made.iface.get_device_count = [](ggml_backend_reg_t) -> size_t { return has_gpu() ? 0 : 1; };
    made.iface.get_device = [](ggml_backend_reg_t, size_t) { return device(); };
    made.iface.get_proc_address = [](ggml_backend_reg_t, const char* function) {
      const bool is_known = std::string_view(function) == "ggml_backend_set_n_threads";
      return is_known ? reinterpret_cast<void*>(set_threads) : nullptr;
    };
    return made;
  }();
  return &only;
}

/// ggml changes its structures and renumbers its operations even within one version.
bool is_the_ggml_of_the_build() {
  const auto before_dash = [](std::string_view text) { return text.substr(0, text.find('-')); };
  const std::string_view built = TURNOUT_GGML_COMMIT;
  const std::string_view running = before_dash(ggml_commit());
  const bool knows_commits = !built.empty() && running != "unknown";
  const std::pair<ggml_op, std::string_view> operations[] = {
      {GGML_OP_ADD, "ADD"},   {GGML_OP_ADD_ID, "ADD_ID"},   {GGML_OP_MUL, "MUL"},
      {GGML_OP_VIEW, "VIEW"}, {GGML_OP_MUL_MAT, "MUL_MAT"}, {GGML_OP_MUL_MAT_ID, "MUL_MAT_ID"},
      {GGML_OP_GLU, "GLU"}};
  if (before_dash(ggml_version()) != TURNOUT_GGML_VERSION) return false;
  if (knows_commits && !built.starts_with(running)) return false;
  return std::ranges::all_of(operations,
                             [](auto each) { return ggml_op_name(each.first) == each.second; });
}

}  // namespace
}  // namespace turnout::ggml

extern "C" TURNOUT_API ggml_backend_reg_t ggml_backend_init() {
  using namespace turnout::ggml;
  if (!is_the_ggml_of_the_build()) {
    GGML_LOG_ERROR(
        "Turnout: the plugin was built for ggml %s (commit %.7s), but this is ggml %s (commit %s); "
        "build it again, with LLAMA_CPP set to this program's source tree\n",
        TURNOUT_GGML_VERSION, *TURNOUT_GGML_COMMIT != 0 ? TURNOUT_GGML_COMMIT : "unknown",
        ggml_version(), ggml_commit());
    return nullptr;
  }
  if (has_gpu()) {
    GGML_LOG_WARN("Turnout: not used, since llama.cpp could not then run prompts on its GPU\n");
  }
  return registry();
}
