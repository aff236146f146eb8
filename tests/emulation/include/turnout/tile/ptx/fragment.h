// Stands in for the header of the same name under include/, which has the contracts.
#pragma once

#include "turnout/tile/types.h"

namespace turnout::tile::ptx {

Quad load_matrices(SharedAddress from);

}  // namespace turnout::tile::ptx
