// What this CPU can do at best. Each call takes some milliseconds and returns one sample.
#pragma once

#include <cstddef>

extern "C" {

/// Bytes a second, reading `data` once. It should be far larger than the caches.
double read_bandwidth(const void* data, size_t bytes, int threads);

/// Operations a second of the AVX-512 dot products on registers; 0 if the CPU lacks them.
double int8_rate(int threads);
double bfloat16_rate(int threads);
}
