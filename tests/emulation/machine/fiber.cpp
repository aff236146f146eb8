#include "machine/fiber.h"

#include <sys/mman.h>

#include <new>

#include "machine/sanitizer.h"

#ifndef TURNOUT_UCONTEXT
// Saves the callee-saved registers on this stack and restores those of the other.
extern "C" void turnout_swap_stacks(void** save, void* restore);
asm(R"(
  .pushsection .text
  .p2align 4
  .globl turnout_swap_stacks
  .hidden turnout_swap_stacks
  .type turnout_swap_stacks, @function
turnout_swap_stacks:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  ret
  .size turnout_swap_stacks, . - turnout_swap_stacks
  .popsection
)");
#endif

namespace turnout::emulation {
namespace {

constexpr size_t guard_bytes = 64 * 1024;
constexpr size_t mapping_bytes = 512 * 1024;

Fiber* leaving = nullptr;
Fiber* entering = nullptr;

}  // namespace

Fiber::~Fiber() {
  if (mapping_ == nullptr) return;
  ASAN_UNPOISON_MEMORY_REGION(stack_, stack_bytes_);
  munmap(mapping_, mapping_bytes);
}

void Fiber::allocate_stack() {
  void* mapping = mmap(nullptr, mapping_bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  mapping_ = static_cast<uint8_t*>(mapping);
  mprotect(mapping_, guard_bytes, PROT_NONE);
  // Lanes run the same code, so stacks with the same alignment would fight over a few cache sets.
  static size_t stagger = 0;
  stagger = (stagger + 37 * 64) % (64 * 1024);
  stack_ = mapping_ + guard_bytes;
  stack_bytes_ = mapping_bytes - guard_bytes - stagger;
}

void Fiber::reset(void (*entry)()) {
  if (mapping_ == nullptr) allocate_stack();
  entry_ = entry;
  uint8_t* top = mapping_ + guard_bytes + stack_bytes_;
  if (last_frame_ != nullptr) ASAN_UNPOISON_MEMORY_REGION(last_frame_, top - last_frame_);
#ifdef TURNOUT_UCONTEXT
  getcontext(&context_);
  context_.uc_stack.ss_sp = mapping_ + guard_bytes;
  context_.uc_stack.ss_size = stack_bytes_;
  makecontext(&context_, start, 0);
#else
  // Six registers, the address to return to, and a null caller that ends backtraces.
  void** frame = reinterpret_cast<void**>(top) - 8;
  for (int i = 0; i < 8; ++i) frame[i] = nullptr;
  frame[6] = reinterpret_cast<void*>(start);
  stack_pointer_ = frame;
#endif
}

void Fiber::switch_to(Fiber& next) {
  void* fake_stack = nullptr;
  jump(next, &fake_stack);
  land(fake_stack);
}

void Fiber::leave_for(Fiber& next) { jump(next, nullptr); }

void Fiber::start() {
  land(nullptr);
  entering->entry_();
}

void Fiber::jump(Fiber& next, [[maybe_unused]] void** fake_stack) {
  leaving = this;
  entering = &next;
#ifdef TURNOUT_ASAN
  constexpr int frame_bytes = 1024;  // Covers the locals of callers that this was inlined into.
  last_frame_ = static_cast<uint8_t*>(__builtin_frame_address(0)) - frame_bytes;
  __sanitizer_start_switch_fiber(fake_stack, next.stack_, next.stack_bytes_);
#endif
#ifdef TURNOUT_UCONTEXT
  swapcontext(&context_, &next.context_);
#else
  turnout_swap_stacks(&stack_pointer_, next.stack_pointer_);
#endif
}

void Fiber::land([[maybe_unused]] void* fake_stack) {
#ifdef TURNOUT_ASAN
  // This is also how the bounds of a host thread's stack become known.
  __sanitizer_finish_switch_fiber(fake_stack, &leaving->stack_, &leaving->stack_bytes_);
#endif
}

}  // namespace turnout::emulation
