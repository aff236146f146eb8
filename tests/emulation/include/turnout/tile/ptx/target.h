// Stands in for the header of the same name under include/. One build serves every emulated card,
// so these are answered when the kernel runs.
#pragma once

namespace turnout::tile::ptx {

bool has_tma();
bool has_fp8();

}  // namespace turnout::tile::ptx
