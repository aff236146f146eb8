// One CTA's share of a conversion of rows. The plan's first kernel runs it in spare CTAs.
#pragma once

#include "cuda/activations/convert_rows.h"
#include "cuda/activations/piece.cuh"

namespace turnout::cuda {

inline constexpr int batch_pieces = 4;  ///< What a thread has in flight, and keeps in registers.

/// Aligned 16-bit values, kept as they came.
template <class T>
struct NarrowBatch {
  static constexpr int count = batch_pieces;
  tile::Quad pairs[count];

  TURNOUT_DEVICE Piece piece(int index) const { return widen_piece<T>(pairs[index]); }
};

/// Values of any other type or alignment, as floats in the same number of registers.
struct WideBatch {
  static constexpr int count = batch_pieces / 2;
  Piece pieces[count];

  TURNOUT_DEVICE Piece piece(int index) const { return pieces[index]; }
};

/// The warps that share one row.
class RowTeam {
 public:
  TURNOUT_DEVICE RowTeam(const ConvertParams& params, int cta)
      : params_(params), threads_(params.row_warps * tile::warp_threads) {
    const int thread = static_cast<int>(threadIdx.x);
    const int shift = __ffs(threads_) - 1;
    thread_ = thread & (threads_ - 1);
    row_ = cta * (convert_warps * tile::warp_threads >> shift) + (thread >> shift);
    if (row_ >= params.rows || (params.row_limit != nullptr && row_ >= *params.row_limit)) return;
    expert_ = params.row_expert != nullptr ? params.row_expert[row_] : 0;
    if (expert_ < 0) return;
    columns_ = params.columns;
    source_row_ = params.gather != nullptr ? params.gather[row_] : row_;
  }

  TURNOUT_DEVICE void copy() const {
    if (params_.vector_loads && element_bytes(params_.source.dtype) == 2) return copy_pieces();
    for (int column = thread_; column < columns_; column += threads_) {
      if (element_bytes(params_.source.dtype) == 1) {
        params_.target.at<uint8_t>(row_, column) = params_.source.at<uint8_t>(source_row_, column);
      } else {
        params_.target.at<uint16_t>(row_, column) =
            params_.source.at<uint16_t>(source_row_, column);
      }
    }
  }

  /// The whole CTA calls this.
  template <class Batch>
  TURNOUT_DEVICE void quantize() const {
    const bool by_block = params_.conversion == Conversion::block_scale;
    const bool is_static = !by_block && params_.static_scales.present();
    const bool measures = is_static ? params_.target.dtype == DType::int8 : !by_block;
    const int batch_columns = Batch::count * threads_ * piece_columns;
    Batch batch = {};
    float scale = is_static && columns_ > 0 ? params_.static_scales.at<float>(expert_, 0) : 1.0F;
    if (measures) {
      uint32_t magnitude = 0;
      for (int first = 0; first < columns_; first += batch_columns) {
        load(batch, first);
#pragma unroll
        for (int i = 0; i < Batch::count; ++i)
          magnitude = max(magnitude, magnitude_of(batch.piece(i)));
      }
      magnitude = team_max(magnitude);
      scale = is_static ? static_scale_for(magnitude, scale)
                        : scale_for(magnitude, params_.target.dtype);
    }
    if (!by_block && thread_ == 0 && columns_ > 0) params_.scales.at<float>(row_, 0) = scale;
    const float inverse = 1.0F / scale;
    for (int first = 0; first < columns_; first += batch_columns) {
      if (!measures || columns_ > batch_columns) load(batch, first);
#pragma unroll
      for (int i = 0; i < Batch::count; ++i) {
        const int column = column_of(first, i);
        if (column - thread_ % 32 * piece_columns >= columns_) break;
        const float factor = by_block ? 1.0F / scale_block(batch.piece(i), column) : inverse;
        if (column < columns_) store(scaled(batch.piece(i), factor), column);
      }
    }
  }

 private:
  TURNOUT_DEVICE int column_of(int first, int piece) const {
    return first + (piece * threads_ + thread_) * piece_columns;
  }

  TURNOUT_DEVICE void copy_pieces() const {
    NarrowBatch<tile::bf16> batch;
    for (int first = 0; first < columns_; first += batch_pieces * threads_ * piece_columns) {
      load(batch, first);
#pragma unroll
      for (int i = 0; i < batch_pieces; ++i) {
        const int column = column_of(first, i);
        if (column < columns_)
          *reinterpret_cast<tile::Quad*>(&params_.target.at<uint16_t>(row_, column)) =
              batch.pairs[i];
      }
    }
  }

  /// Columns past the end read as zero.
  template <class T>
  TURNOUT_DEVICE void load(NarrowBatch<T>& batch, int first) const {
#pragma unroll
    for (int i = 0; i < batch_pieces; ++i) {
      const int column = column_of(first, i);
      batch.pairs[i] = column < columns_ ? quad_at<uint16_t>(column) : tile::Quad{};
    }
  }

  TURNOUT_DEVICE void load(WideBatch& batch, int first) const {
#pragma unroll
    for (int i = 0; i < WideBatch::count; ++i) {
      const int column = column_of(first, i);
      if (!params_.vector_loads || column >= columns_) {
        batch.pieces[i] = gather_piece(column);
        continue;
      }
      batch.pieces[i] = float_piece(quad_at<float>(column), quad_at<float>(column + 4));
    }
  }

  /// Any type and stride. The values shift through the piece, which keeps the loop rolled.
  TURNOUT_DEVICE Piece gather_piece(int first) const {
    Piece piece = {};
#pragma unroll 1
    for (int column = first; column < first + piece_columns; ++column) {
#pragma unroll
      for (int i = 1; i < piece_columns; ++i) piece.value[i - 1] = piece.value[i];
      piece.value[piece_columns - 1] =
          column < columns_ ? params_.source.real(source_row_, column) : 0.0F;
    }
    return piece;
  }

  template <class T>
  TURNOUT_DEVICE tile::Quad quad_at(int column) const {
    return *reinterpret_cast<const tile::Quad*>(&params_.source.at<T>(source_row_, 0) + column);
  }

  TURNOUT_DEVICE uint32_t team_max(uint32_t value) const {
    value = ptx::warp_max(value);
    if (params_.row_warps == 1) return value;
    auto* by_warp = reinterpret_cast<uint32_t*>(ptx::shared_memory());
    const int warp = static_cast<int>(threadIdx.x) / tile::warp_threads;
    if (thread_ % tile::warp_threads == 0) by_warp[warp] = value;
    ptx::block_sync();
    return ptx::warp_max(
        by_warp[warp - thread_ / tile::warp_threads + (thread_ & (params_.row_warps - 1))]);
  }

  TURNOUT_DEVICE float scale_block(const Piece& piece, int column) const {
    const auto keep = [&](float scale, int size) TURNOUT_INLINED {
      if (column % size == 0 && column < columns_)
        params_.scales.at<float>(row_, column / size) = scale;
      return scale;
    };
    return params_.target.dtype == DType::int8
               ? keep(group_scale(piece, thread_), int8_group_size)
               : keep(scale_for(block_magnitude(piece, thread_), DType::float8_e4m3),
                      fp8_block_size);
  }

  TURNOUT_DEVICE void store(const Piece& piece, int column) const {
    const Matrix& target = params_.target;
    if (target.dtype == DType::float16) {
      *reinterpret_cast<tile::Quad*>(&target.at<uint16_t>(row_, column)) =
          narrow_piece<tile::f16>(piece);
    } else {
      *reinterpret_cast<uint64_t*>(&target.at<uint8_t>(row_, column)) =
          byte_codes(piece, target.dtype, params_.conversion == Conversion::block_scale);
    }
  }

  const ConvertParams& params_;
  int threads_;
  int thread_ = 0;
  int row_ = 0;
  int source_row_ = 0;
  int expert_ = -1;
  int columns_ = 0;  ///< 0 for a team with no row.
};

TURNOUT_DEVICE void convert_in_cta(const ConvertParams& params, int cta) {
  const RowTeam team(params, cta);
  if (params.conversion == Conversion::copy) {
    team.copy();
  } else if (!params.vector_loads || params.source.dtype == DType::float32) {
    team.quantize<WideBatch>();
  } else if (params.source.dtype == DType::bfloat16) {
    team.quantize<NarrowBatch<tile::bf16>>();
  } else {
    team.quantize<NarrowBatch<tile::f16>>();
  }
}

}  // namespace turnout::cuda
