// AddressSanitizer's interface, whose poisoning macros do nothing in other builds.
#pragma once

#if defined(__SANITIZE_ADDRESS__)
#define TURNOUT_ASAN
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define TURNOUT_ASAN
#endif
#endif

#ifdef TURNOUT_ASAN
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes) ((void)(start), (void)(bytes))
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes) ((void)(start), (void)(bytes))
#endif
