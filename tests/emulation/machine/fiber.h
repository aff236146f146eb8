// Stacks that take turns on one host thread.
#pragma once

#include <cstddef>
#include <cstdint>

// swapcontext makes a system call for the signal mask, which would take most of the running time.
#if !defined(__x86_64__) || defined(TURNOUT_USE_UCONTEXT)
#include <ucontext.h>
#define TURNOUT_UCONTEXT
#endif

namespace turnout::emulation {

/// Until it is first reset, a fiber stands for the stack of whoever switches away from it.
class Fiber {
 public:
  Fiber() = default;
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  /// Drops what the fiber was doing, without unwinding. The next switch to it calls `entry`, which
  /// ends with `leave_for`.
  void reset(void (*entry)());

  /// The running fiber calls these. Only `switch_to` returns, once another switches back.
  void switch_to(Fiber& next);
  void leave_for(Fiber& next);

 private:
  static void start();
  void allocate_stack();
  void jump(Fiber& next, void** fake_stack);
  static void land(void* fake_stack);

#ifdef TURNOUT_UCONTEXT
  ucontext_t context_ = {};
#else
  void* stack_pointer_ = nullptr;
#endif
  void (*entry_)() = nullptr;
  uint8_t* mapping_ = nullptr;
  const void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
  uint8_t* last_frame_ = nullptr;
};

}  // namespace turnout::emulation
