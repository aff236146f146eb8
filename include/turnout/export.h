// Marks the symbols that the shared library exports. Everything else is private.
#pragma once

#define TURNOUT_API __attribute__((visibility("default")))
