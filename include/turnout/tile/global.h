// The layout of a tensor in global memory: [batch, depth, rows, columns].
#pragma once

#include "turnout/tile/types.h"

namespace turnout::tile {

/// Stands for an extent that is known only at run time.
inline constexpr int dynamic = -1;

/// An element of a tensor, and so the first of a tile. Coordinates left out at the front are zero.
struct Index {
  __host__ __device__ constexpr Index(int b, int d, int r, int c)
      : batch(b), depth(d), row(r), column(c) {}
  __host__ __device__ constexpr Index(int d, int r, int c) : Index(0, d, r, c) {}
  __host__ __device__ constexpr Index(int r, int c) : Index(0, 0, r, c) {}
  __host__ __device__ constexpr Index(int c = 0) : Index(0, 0, 0, c) {}

  int batch;
  int depth;
  int row;
  int column;
};

/// A pointer with extents and strides, which the host or a kernel can make. The elements of a row
/// are consecutive. `turnout.tile` builds these members from a torch tensor.
template <class T, int Batches = dynamic, int Depth = dynamic, int Rows = dynamic,
          int Columns = dynamic>
class Global {
  static_assert(detail::is_element<detail::Plain<T>>,
                "a Global holds float, int32_t, bf16, f16, e4m3 or s8");
  static_assert(Batches >= dynamic && Depth >= dynamic && Rows >= dynamic && Columns >= dynamic,
                "an extent is `dynamic` or not negative");

 public:
  using Element = detail::Plain<T>;

  /// A tensor with no gaps. `extents` are the dynamic ones, in order.
  template <class... Extents>
  __host__ __device__ explicit Global(T* data, Extents... extents) : data_(data) {
    static_assert(sizeof...(Extents) == (Batches == dynamic) + (Depth == dynamic) +
                                            (Rows == dynamic) + (Columns == dynamic),
                  "a Global takes a pointer, then one number for each dynamic extent");
    const int given[] = {static_cast<int>(extents)..., 0};
    int next = 0;
    batches_ = Batches == dynamic ? given[next++] : Batches;
    depth_ = Depth == dynamic ? given[next++] : Depth;
    rows_ = Rows == dynamic ? given[next++] : Rows;
    columns_ = Columns == dynamic ? given[next] : Columns;
    row_stride_ = columns_;
    depth_stride_ = row_stride_ * rows_;
    batch_stride_ = depth_stride_ * depth_;
  }

  /// The same extents with other strides, in elements.
  __host__ __device__ Global with_strides(int64_t batch, int64_t depth, int64_t row) const {
    Global result = *this;
    result.batch_stride_ = batch;
    result.depth_stride_ = depth;
    result.row_stride_ = row;
    return result;
  }

  /// The same tensor without its rows from `count` on.
  __host__ __device__ Global<T, Batches, Depth, dynamic, Columns> first_rows(int count) const {
    return {*this, count < rows() ? count : rows()};
  }

  __host__ __device__ T* data() const { return data_; }
  __host__ __device__ int batches() const { return Batches == dynamic ? batches_ : Batches; }
  __host__ __device__ int depth() const { return Depth == dynamic ? depth_ : Depth; }
  __host__ __device__ int rows() const { return Rows == dynamic ? rows_ : Rows; }
  __host__ __device__ int columns() const { return Columns == dynamic ? columns_ : Columns; }
  __host__ __device__ int64_t batch_stride() const { return batch_stride_; }
  __host__ __device__ int64_t depth_stride() const { return depth_stride_; }
  __host__ __device__ int64_t row_stride() const { return row_stride_; }

  /// One element, which must exist.
  __host__ __device__ T& operator[](Index at) const {
    return data_[at.batch * batch_stride_ + at.depth * depth_stride_ + at.row * row_stride_ +
                 at.column];
  }

 private:
  template <class, int, int, int, int>
  friend class Global;

  template <int OtherRows>
  __host__ __device__ Global(const Global<T, Batches, Depth, OtherRows, Columns>& other, int count)
      : data_(other.data_),
        batches_(other.batches_),
        depth_(other.depth_),
        rows_(count < 0 ? 0 : count),
        columns_(other.columns_),
        batch_stride_(other.batch_stride_),
        depth_stride_(other.depth_stride_),
        row_stride_(other.row_stride_) {}

  T* data_;
  int32_t batches_;
  int32_t depth_;
  int32_t rows_;
  int32_t columns_;
  int64_t batch_stride_;
  int64_t depth_stride_;
  int64_t row_stride_;
};

template <class T, int Rows = dynamic, int Columns = dynamic>
using Matrix = Global<T, 1, 1, Rows, Columns>;

template <class T, int Length = dynamic>
using Vector = Global<T, 1, 1, 1, Length>;

}  // namespace turnout::tile
