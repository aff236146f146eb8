// Usage: turnout_mistakes SEEDS SCENARIO...
// For each seed, runs the scenarios in turn and prints a paragraph for each: "right", "wrong" or
// the error.
#include "mistakes.h"

#include <cstdio>
#include <future>

#include "machine/controls.h"
#include "turnout/error.h"

int main(int argc, char** argv) {
  using namespace turnout::mistakes;
  Scenarios scenarios = pipeline_scenarios();
  scenarios.merge(rule_scenarios());
  scenarios["two_host_threads"] = [&] {
    const auto repeat = [&] {
      int right = 0;
      for (int i = 0; i < 8; ++i) right += scenarios.at("none")();
      return right == 8;
    };
    std::future<bool> other = std::async(std::launch::async, repeat);
    return repeat() && other.get();
  };

  const int seeds = argc > 1 ? std::stoi(argv[1]) : 0;
  for (int seed = 0; seed < seeds; ++seed) {
    turnout_emulation_set_seed(seed);
    for (int i = 2; i < argc; ++i) {
      try {
        std::printf("%s\n\n", scenarios.at(argv[i])() ? "right" : "wrong");
      } catch (const turnout::DeviceError& error) {
        std::printf("%s\n\n", error.what());
      }
    }
  }
}
