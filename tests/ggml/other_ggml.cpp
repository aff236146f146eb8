// Preloaded, this makes a program's ggml claim the version and commit in the environment.
#include <cstdlib>

extern "C" const char* ggml_version() { return std::getenv("CLAIMED_VERSION"); }
extern "C" const char* ggml_commit() { return std::getenv("CLAIMED_COMMIT"); }
