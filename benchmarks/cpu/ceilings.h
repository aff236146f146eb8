// What this CPU can do at best. Each call takes some milliseconds and returns one sample.
#pragma once

#include <cstddef>

extern "C" {

/// Seconds, for timing work on `threads` threads. One thread is timed by its own CPU time, which
/// leaves out the turns of other programs; more are timed by the wall clock.
double clock_seconds(int threads);

/// Bytes a second, reading `data` once. It should be far larger than the caches.
double read_bandwidth(const void* data, size_t bytes, int threads);

/// Operations a second on registers, by the CPU's best vector instructions from AVX2 on. AMX is
/// not counted.
double int8_rate(int threads);
double bfloat16_rate(int threads);
}
