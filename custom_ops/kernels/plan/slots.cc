#include "custom_ops/kernels/plan/slots.h"

#include "custom_ops/kernels/plan/tuning.h"

namespace fused_rope::plan {
namespace {

bool IsAligned(const View& view, int element_bytes, int width) {
  const Strides& x = view.strides;
  const int alignment = std::min(element_bytes * width, kVectorBytes);
  return !view.data || (reinterpret_cast<uintptr_t>(view.data) % alignment == 0 && x.element == 1 &&
                        (x.batch | x.seq | x.head | x.group) % width == 0);
}

bool WindowAndTablesFit(const Work& work, int width) {
  const Angles& angles = work.angles;
  const auto fits = [&](const Table& x) {
    const View view{const_cast<void*>(x.data), {x.batch_stride, x.row_stride, 0, x.column_stride}};
    return IsAligned(view, (angles.tables_are_wide ? RealBytesOf : BytesOf)(work.dtype), width);
  };
  const int unbroken = work.rotary_dim / (work.pairing == Pairing::kHalf ? 2 : 1);
  return (work.rotary_start | unbroken) % width == 0 &&
         (angles.source != AngleSource::kCosSin || (fits(angles.cos) && fits(angles.sin)));
}

}  // namespace

bool DataFits(const Work& work, int width) {
  const int bytes = BytesOf(work.dtype);
  return std::all_of(work.parts, work.parts + kMaxParts, [&](const Part& part) {
    const View weight{const_cast<void*>(part.weight), {0, 0, 0, 1}};
    return (part.width % width == 0 && IsAligned(part.x, bytes, width) &&
            IsAligned(part.y, part.y_is_float8 ? 1 : bytes, width) &&
            IsAligned(part.x_gradient, bytes, width) &&
            IsAligned(weight, part.weight_is_wide ? 4 : bytes, width));
  });
}

Instance WidestInstance(Kernel kernel, const Work& work) {
  const Angles& angles = work.angles;
  const bool is_norm = kernel == Kernel::kNorm || kernel == Kernel::kNormBackward;
  const bool has_tables = angles.source == AngleSource::kCosSin;
  const Tables tables = !has_tables                                          ? Tables::kNone
                        : angles.tables_are_wide && BytesOf(work.dtype) == 2 ? Tables::kFloat32
                                                                             : Tables::kLikeData;
  // The norm's wider instances keep one address for both tables, and know nothing of ids.
  const bool needs_cells =
      is_norm && has_tables &&
      (angles.positions.ids || angles.cos.batch_stride != angles.sin.batch_stride ||
       angles.cos.row_stride != angles.sin.row_stride);

  const auto listed = kInstances.Of(kernel);
  for (int width = WidestOf(work.dtype);; width /= 2) {
    const bool fills_cells =
        is_norm && width * BytesOf(work.dtype) <= tuning::norm::kCellsForTablesBytes;
    const Instance instance{{},    kernel,       work.dtype,
                            width, work.pairing, fills_cells ? Tables::kNone : tables};
    const auto is_like = [&](const Instance& x) { return x.IsLike(instance); };
    const bool fits =
        WindowAndTablesFit(work, width) && DataFits(work, width) && (fills_cells || !needs_cells);
    if (width == 1 || (fits && std::any_of(listed.begin(), listed.end(), is_like))) return instance;
  }
}

}  // namespace fused_rope::plan
