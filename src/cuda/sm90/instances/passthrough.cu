#include "cuda/formats/passthrough.cuh"
#include "cuda/sm90/instances/kernels_of.cuh"

namespace turnout::cuda::sm90 {

/// wgmma reads these weights from shared memory itself.
template <class F>
struct FromShared : F {
  static constexpr bool in_registers = false;

  class Block {
   public:
    using Element = typename F::Element;

    TURNOUT_DEVICE Block(tile::SharedAddress block, const GroupReading& /*groups*/, int /*thread*/)
        : codes_{within_cta(block)}, scales_(F::scales_of(block)) {}

    TURNOUT_DEVICE Descriptor<Element> operand(int step) const { return codes_.step(step); }
    TURNOUT_DEVICE tile::FloatPair scale(int /*step*/) const { return scales_; }

   private:
    PanelTile<Element> codes_;
    tile::FloatPair scales_;
  };
};

template <class T, bool BlockScales>
struct OnHopper<Passthrough<T, BlockScales>> {
  using Format = FromShared<Passthrough<T, BlockScales>>;
};
template <class T>
struct OnHopper<SplitInputs<T>> {
  using Format = FromShared<SplitInputs<T>>;
};

template <class T, bool BlockScales>
inline constexpr KernelTuning tuning_of<Passthrough<T, BlockScales>> = {
    .wide_width = tile::same_type<T, tile::e4m3> ? 128 : 160};
template <class T>
inline constexpr KernelTuning tuning_of<SplitInputs<T>> = {.decodes = false};

template GemmKernels Instances::kernels<Passthrough<tile::bf16, false>>();
template GemmKernels Instances::kernels<Passthrough<tile::f16, false>>();
template GemmKernels Instances::kernels<Passthrough<tile::s8, false>>();
template GemmKernels Instances::kernels<Passthrough<tile::e4m3, false>>();
template GemmKernels Instances::kernels<Passthrough<tile::e4m3, true>>();
template GemmKernels Instances::kernels<SplitInputs<tile::bf16>>();
template GemmKernels Instances::kernels<SplitInputs<tile::f16>>();

}  // namespace turnout::cuda::sm90
