// Times the layer over instruction sets and thread counts, with no Python. Each option takes a
// list:
//
//     sweep model=qwen3,granite format=int4/int8,bf16 tokens=1,512 set=avx2,avx512 threads=1,16
//
// Within a row the cells and the ceilings take turns, and each keeps its best time.
#include <omp.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include "../../tests/cpu/problem.h"
#include "ceilings.h"
#include "core/tuning.h"

namespace {

using namespace turnout;
using check::Tensor;

struct Model {
  int64_t experts;
  int32_t top_k;
  int64_t hidden;
  int64_t inner;
};

struct Kind {
  Format format;
  Compute compute = Compute::native;
  int32_t group_size = 0;
  DType x_type = DType::bfloat16;
};

const std::map<std::string, Model> models = {{"qwen3", {128, 8, 2048, 768}},
                                             {"granite", {32, 8, 1024, 512}},
                                             {"mixtral", {8, 2, 4096, 14336}}};

const std::map<std::string, Kind> kinds = {
    {"int4/int8", {Format::int4, Compute::int8, 128}},
    {"int4g32/int8", {Format::int4, Compute::int8, 32}},
    {"int8/int8", {Format::int8, Compute::int8}},
    {"bf16", {Format::bfloat16}},
    {"fp16", {Format::float16, Compute::native, 0, DType::float16}},
    {"int4", {Format::int4, Compute::native, 128}},
    {"int4/fp16", {Format::int4, Compute::native, 128, DType::float16}},
    {"int8", {Format::int8}},
    {"fp8", {Format::fp8}},
    {"fp8_block/fp8", {Format::fp8_block, Compute::fp8}},
    {"mxfp4", {Format::mxfp4}},
    {"nvfp4", {Format::nvfp4}}};

/// Copies of one random expert, in enough layers that no cache holds them from turn to turn.
class Layers {
 public:
  Layers(const Model& model, const Kind& kind) {
    const auto random = [&](int64_t outputs, int64_t inputs) {
      return check::Weight::random(
          {kind.format, 1, outputs, inputs, kind.group_size, DType::bfloat16});
    };
    const check::Weight gate = random(model.inner, model.hidden);
    const check::Packed up(random(model.inner, model.hidden), &gate, kind.compute);
    const check::Packed down(random(model.hidden, model.inner), nullptr, kind.compute);
    expert_bytes = up.memory.size + down.memory.size;
    const int64_t count = ceil_div(int64_t{1} << 30, expert_bytes * model.experts);
    memory = check::bytes(count * model.experts * expert_bytes);
    auto* next = static_cast<uint8_t*>(memory.view.data);
    // `prepack` asks for huge pages too.
    madvise(next - reinterpret_cast<uintptr_t>(next) % 4096, memory.size, MADV_HUGEPAGE);
    const auto copy = [&](const check::Packed& packed) {
      PackedWeight weight = packed.weight;
      weight.spec.experts = model.experts;
      weight.data = next;
      for (int64_t e = 0; e < model.experts; ++e, next += packed.memory.size) {
        std::memcpy(next, packed.weight.data, packed.memory.size);
      }
      return weight;
    };
    for (int64_t i = 0; i < count; ++i) layers_.push_back({copy(up), copy(down)});
  }

  const Experts& next() { return layers_[turn_++ % layers_.size()]; }

  int64_t expert_bytes;
  Tensor memory;

 private:
  std::vector<Experts> layers_;
  size_t turn_ = 0;
};

struct Cell {
  std::string set;
  int threads;
  double seconds = 1e9;
};

void time_cells(std::vector<Cell>& cells, Layers& layers, const Model& model, const Kind& kind,
                int64_t tokens) {
  const Tensor x = Tensor::random(kind.x_type, {tokens, model.hidden});
  const Tensor out(kind.x_type, {tokens, model.hidden});
  const Tensor workspace = check::bytes(
      cpu_backend().layer_workspace_bytes(layers.next(), tokens, model.top_k, kind.x_type));
  const int calls = tokens <= 8 ? 8 : 1;
  for (Cell& cell : cells) {
    set_tuning("cpu_isa=" + cell.set);
    double seconds = 0;
    for (int i = 0; i < calls; ++i) {
      const Tensor logits = Tensor::random(DType::float32, {tokens, model.experts});
      const LayerCall call{out.view, x.view, {}, {}, logits.view, {model.top_k}, layers.next()};
      const double start = clock_seconds(cell.threads);
      cpu_backend().layer(call, {.workspace = workspace.view.data, .threads = cell.threads});
      seconds += clock_seconds(cell.threads) - start;
    }
    cell.seconds = std::min(cell.seconds, seconds / calls);
  }
}

void run_row(std::vector<Cell> cells, Layers& layers, const Model& model, const Kind& kind,
             int64_t tokens, int rounds) {
  const int threads = cells.back().threads;
  double bandwidth = 0, rate = 0;
  for (int round = 0; round < rounds; ++round) {
    bandwidth =
        std::max(bandwidth, read_bandwidth(layers.memory.view.data, layers.memory.size, threads));
    rate =
        std::max(rate, kind.compute == Compute::int8 ? int8_rate(threads) : bfloat16_rate(threads));
    time_cells(cells, layers, model, kind, tokens);
  }
  const double hit = model.experts * (1 - std::pow(1 - 1.0 * model.top_k / model.experts, tokens));
  const double bytes = hit * layers.expert_bytes + 4.0 * tokens * model.hidden;
  const double operations = 6.0 * tokens * model.top_k * model.hidden * model.inner;
  const double floor = std::max(bytes / bandwidth, operations / rate);
  std::printf("floor %7.3f ms (%3.0f GB/s, %4.0f Gop/s)", floor * 1e3, bandwidth / 1e9, rate / 1e9);
  for (const Cell& cell : cells) {
    std::printf(" | %s x%d %8.3f ms", cell.set.c_str(), cell.threads, cell.seconds * 1e3);
    if (cell.threads == threads) std::printf(" %3.0f%%", 100 * floor / cell.seconds);
  }
  std::puts("");
  std::fflush(stdout);
}

std::vector<std::string> split(const std::string& text) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, ',');) parts.push_back(part);
  return parts;
}

}  // namespace

int main(int count, char** arguments) {
  std::map<std::string, std::string> options = {{"model", "qwen3"},
                                                {"format", "int4/int8"},
                                                {"tokens", "1,8,64,512"},
                                                {"set", "avx512"},
                                                {"threads", std::to_string(omp_get_max_threads())},
                                                {"rounds", "5"}};
  for (int i = 1; i < count; ++i) {
    const std::string argument = arguments[i];
    const size_t equals = argument.find('=');
    options.at(argument.substr(0, equals)) = argument.substr(equals + 1);
  }
  std::vector<Cell> cells;
  for (const std::string& threads : split(options["threads"])) {
    for (const std::string& set : split(options["set"])) cells.push_back({set, std::stoi(threads)});
  }
  for (const std::string& model : split(options["model"])) {
    for (const std::string& kind : split(options["format"])) {
      Layers layers(models.at(model), kinds.at(kind));
      for (const std::string& tokens : split(options["tokens"])) {
        std::printf("%-7s %-13s %4s: ", model.c_str(), kind.c_str(), tokens.c_str());
        run_row(cells, layers, models.at(model), kinds.at(kind), std::stoll(tokens),
                std::stoi(options["rounds"]));
      }
    }
  }
}
