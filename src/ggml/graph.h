// Runs the part of a graph that ggml's scheduler has given to the plugin.
#pragma once

#include <ggml-backend.h>
#include <ggml-cpp.h>

#include <cstddef>
#include <cstdint>
#include <memory>

#include "ggml/expert_block.h"

namespace turnout::ggml {

/// Whether a `GraphRunner` takes this node.
bool is_supported(const ggml_tensor& node);

class GraphRunner {
 public:
  GraphRunner();

  void set_threads(int threads);
  ggml_status run(ggml_cgraph& graph);

 private:
  /// Memory that grows with need. Nothing is kept from one use to the next.
  class Scratch {
   public:
    template <class T>
    T* take(int64_t count) {
      const size_t bytes = static_cast<size_t>(count) * sizeof(T);
      if (bytes > bytes_) {
        memory_.reset();
        bytes_ = 0;
        memory_ = std::make_unique_for_overwrite<std::byte[]>(bytes);
        bytes_ = bytes;
      }
      return reinterpret_cast<T*>(memory_.get());
    }

   private:
    std::unique_ptr<std::byte[]> memory_;
    size_t bytes_ = 0;
  };

  Resources lend(size_t workspace_bytes);
  /// Returns the index of the last node that it has run, or -1 if no whole block starts here.
  int run_block_at(ggml_cgraph& graph, int first);
  void run_block(const ExpertBlock& block, const ggml_tensor& out);
  void multiply(const ggml_tensor& node);
  void multiply_by_id(const ggml_tensor& node);
  ggml_status run_in_ggml(ggml_tensor& node);

  int threads_ = 1;
  Scratch workspace_, rows_, results_, routing_;
  ggml_backend_ptr cpu_;
  ggml_context_ptr context_;
  ggml_cgraph* one_node_;
  bool has_reported_ = false;
};

}  // namespace turnout::ggml
