// What this CPU can do at best. Each call takes some milliseconds and returns one sample.
#pragma once

#include <cstddef>

extern "C" {

/// Seconds, for timing work on `threads` threads. One thread is timed by its own CPU time, which
/// leaves out the turns of other programs; more are timed by the wall clock.
double clock_seconds(int threads);

/// Bytes a second, reading `data` once. It should be far larger than the caches.
double read_bandwidth(const void* data, size_t bytes, int threads);

/// Operations a second of the AVX-512 dot products on registers; 0 if the CPU lacks them.
double int8_rate(int threads);
double bfloat16_rate(int threads);
}
