#include "machine/ranks.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <random>
#include <vector>

#include "machine/controls.h"

namespace turnout::emulation {
namespace {

enum class State { working, waiting, gone };

constexpr uint64_t tick_nanoseconds = 1'000'000;

std::mutex mutex;
std::condition_variable turn_changed;
std::vector<State> states;
std::mt19937_64 order;
int turn = 0;
uint64_t now = 0;
thread_local int own_rank = -1;

/// A rank mostly keeps its turn, so that it often runs as far ahead as the protocol lets it.
void choose_turn(State own) {
  const bool all_wait = own == State::waiting && std::ranges::count(states, State::working) == 1;
  if (all_wait) now += tick_nanoseconds;
  if (all_wait || own != State::waiting)
    std::ranges::replace(states, State::waiting, State::working);
  if (!all_wait) states[own_rank] = own;
  if (own == State::working && order() % 4 != 0) return;
  if (std::ranges::count(states, State::working) == 0) return;
  do {
    turn = static_cast<int>(order() % states.size());
  } while (states[turn] != State::working);
  turn_changed.notify_all();
}

}  // namespace

bool is_rank() { return own_rank >= 0; }

void pass_turn(bool waits) {
  if (!is_rank()) return;
  std::unique_lock lock(mutex);
  choose_turn(waits ? State::waiting : State::working);
  turn_changed.wait(lock, [] { return turn == own_rank; });
}

uint64_t rank_nanoseconds() { return now; }

}  // namespace turnout::emulation

using namespace turnout::emulation;

void turnout_emulation_start_ranks(int ranks, uint64_t seed) {
  const std::lock_guard lock(mutex);
  states.assign(ranks, State::working);
  order.seed(seed);
  turn = static_cast<int>(seed % ranks);
}

void turnout_emulation_enter_rank(int rank) {
  std::unique_lock lock(mutex);
  own_rank = rank;
  turn_changed.wait(lock, [] { return turn == own_rank; });
}

void turnout_emulation_leave_rank() {
  const std::lock_guard lock(mutex);
  choose_turn(State::gone);
  own_rank = -1;
}
