// The steps that `ExpertParallel` takes between its collectives. They have no public counterpart.
// A token goes once to each destination that has one of its experts, as a message.
#pragma once

#include <cstdint>

#include "core/numbers.h"
#include "core/portable.h"
#include "turnout/tensor.h"

namespace turnout {

template <class T>
TURNOUT_HOST_DEVICE T& element_of(const TensorView& tensor, int64_t row, int64_t column = 0) {
  return static_cast<T*>(tensor.data)[row * tensor.strides[0] + column * tensor.strides[1]];
}

/// A row of the int32 table [global experts, 3].
struct ExpertPlace {
  int32_t destination = -1;
  int32_t local_id = -1;
  int32_t first_message = 0;  ///< Of that destination, where every token has a place at each.
};

TURNOUT_HOST_DEVICE int64_t id_at(const TensorView& ids, int64_t token, int64_t slot) {
  return ids.dtype == DType::int64 ? element_of<int64_t>(ids, token, slot)
                                   : element_of<int32_t>(ids, token, slot);
}

TURNOUT_HOST_DEVICE ExpertPlace place_of(const TensorView& places, int64_t id) {
  if (id < 0 || id >= places.shape[0]) return {};
  return {element_of<int32_t>(places, id, 0), element_of<int32_t>(places, id, 1),
          element_of<int32_t>(places, id, 2)};
}

/// The outputs are int32 [tokens, top_k], with -1 for a route that adds nothing.
struct AddressCall {
  TensorView messages = {};    ///< The destination, at a token's first slot that goes there.
  TensorView results = {};     ///< The destination, at each slot that gets a result.
  TensorView fixed_rows = {};  ///< That result's row, where every token has a place.
  TensorView ids = {};
  TensorView places = {};
  bool by_route = true;  ///< Otherwise a message gets one result.

  TURNOUT_HOST_DEVICE void address(int64_t token, int64_t slot) const {
    const ExpertPlace place = place_of(places, id_at(ids, token, slot));
    int32_t first = place.destination;
    for (int64_t earlier = 0; earlier < slot; ++earlier) {
      if (place_of(places, id_at(ids, token, earlier)).destination == first) first = -1;
    }
    const int32_t result = by_route ? place.destination : first;
    const int64_t message = place.first_message + token;
    element_of<int32_t>(messages, token, slot) = first;
    element_of<int32_t>(results, token, slot) = result;
    element_of<int32_t>(fixed_rows, token, slot) =
        result < 0 ? -1 : static_cast<int32_t>(by_route ? message * ids.shape[1] + slot : message);
  }
};

/// Rows of tokens. `scales` is absent unless `x` is quantized.
struct TokenRows {
  TensorView x = {};
  TensorView scales = {};
  TensorView ids = {};
  TensorView weights = {};
};

/// Row m of `out` is made from row `tokens[m]` of `in`, and quantized if only `out` has scales. Its
/// `x` has rows that are aligned and padded to 16 bytes, and its ids and weights are 32 bits wide.
struct PackCall {
  TokenRows out = {};
  TokenRows in = {};
  TensorView tokens = {};  ///< int32
  /// int32. With `places`, the destination whose local ids the row gets. Without, the one route
  /// that it gets, as token * top_k + slot.
  TensorView selectors = {};
  TensorView places = {};

  /// Everything but x and new scales, for the workers `first`, `first + step` and so on of a row.
  TURNOUT_HOST_DEVICE void pack_routes(int64_t row, int first, int step) const {
    const int32_t token = element_of<int32_t>(tokens, row);
    const int32_t selector = element_of<int32_t>(selectors, row);
    for (int64_t slot = first; slot < out.ids.shape[1]; slot += step) {
      const int64_t source = places.data != nullptr ? slot : selector % in.ids.shape[1];
      int64_t id = id_at(in.ids, token, source);
      if (places.data != nullptr) {
        const ExpertPlace place = place_of(places, id);
        id = place.destination == selector ? place.local_id : -1;
      }
      element_of<int32_t>(out.ids, row, slot) = static_cast<int32_t>(id);
      element_of<float>(out.weights, row, slot) =
          load_float(in.weights.data, in.weights.dtype,
                     token * in.weights.strides[0] + source * in.weights.strides[1]);
    }
    for (int64_t block = first; block < in.scales.shape[1]; block += step) {
      element_of<float>(out.scales, row, block) = element_of<float>(in.scales, token, block);
    }
  }
};

/// Each token's sum of its rows in slot order and then of `addend`, rounded as in a layer.
struct CombineCall {
  TensorView out = {};  ///< [tokens, hidden]
  /// [rows, hidden]. On a GPU they have the type of `out`, and are aligned and padded to 16 bytes.
  TensorView results = {};
  TensorView rows = {};     ///< int32 [tokens, top_k] without gaps, of `results` or -1.
  TensorView weights = {};  ///< Optional, and only for the CPU: a GPU weighs before it rounds.
  TensorView addend = {};
};

}  // namespace turnout
