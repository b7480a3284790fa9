// Every instance of a kernel that is compiled. Users compile them at install, so keep them few. The
// planner chooses among these, and tests/kernels/test_plans.py fails for one that it never reaches.
#pragma once

#include <array>
#include <initializer_list>

#include "custom_ops/kernels/angles.h"

namespace fused_rope::plan {

// Those before kSoftmax have a pairing.
enum class Kernel {
  kRotate,
  kRotateStaged,
  kSumHeads,
  kTableGradients,
  kNorm,
  kNormBackward,
  kSoftmax,
  kSoftmaxBackward,
  kMaskGradient,
  kSumRows,
};
inline constexpr std::array kKernelNames = {
    "rotate",        "rotate_staged", "sum_heads",        "table_gradients", "norm",
    "norm_backward", "softmax",       "softmax_backward", "mask_gradient",   "sum_rows"};

// Where an instance gets cos and sin.
enum class Tables {
  kNone,      // It computes them, or needs none. But see kCellsForTablesBytes.
  kLikeData,  // From tables of the data's type.
  kFloat32,   // From float32 tables, beside 16-bit data.
};

// What else sets an instance apart.
struct Variant {
  // The norm: the heads of a row, and the threads that share a multiprocessor's registers.
  int heads = 0, threads = 0;
  // The softmax: rows need not start and end with a vector, or they outgrow the block.
  bool is_ragged = false, has_spans = false;
};

struct Instance : Variant {
  Kernel kernel;
  DType dtype;
  int width = 1;  // Elements in a vector.
  Pairing pairing = Pairing::kHalf;
  Tables tables = Tables::kNone;

  // In all but the variant.
  constexpr bool IsLike(const Instance& x) const {
    return kernel == x.kernel && dtype == x.dtype && width == x.width && pairing == x.pairing &&
           tables == x.tables;
  }
  constexpr bool operator==(const Instance& x) const {
    return IsLike(x) && heads == x.heads && threads == x.threads && is_ragged == x.is_ragged &&
           has_spans == x.has_spans;
  }
};

namespace instances {

// A row stands for each combination of its choices.
struct Row {
  Kernel kernel;
  std::initializer_list<DType> dtypes;
  std::initializer_list<int> widths;
  std::initializer_list<Pairing> pairings;
  std::initializer_list<Tables> tables;
  std::initializer_list<Variant> variants;
};

struct Range {
  const Instance *first, *last;

  constexpr const Instance* begin() const { return first; }
  constexpr const Instance* end() const { return last; }
  constexpr int size() const { return last - first; }
};

struct List {
  std::array<Instance, 400> all{};
  int count = 0;

  constexpr List(std::initializer_list<Row> rows) {
    for (const Row& row : rows)
      for (const DType dtype : row.dtypes)
        for (const int width : row.widths)
          for (const Pairing pairing : row.pairings)
            for (const Tables tables : row.tables)
              for (const Variant variant : row.variants)
                all[count++] = {variant, row.kernel, dtype, width, pairing, tables};
  }

  // Those of one kernel, whose rows must follow one another.
  constexpr Range Of(Kernel kernel) const {
    int first = 0;
    while (all[first].kernel != kernel) ++first;
    int last = first;
    while (last < count && all[last].kernel == kernel) ++last;
    return {all.data() + first, all.data() + last};
  }
};

constexpr DType f16 = DType::kFloat16, bf16 = DType::kBFloat16, f32 = DType::kFloat32,
                f64 = DType::kFloat64;
constexpr Pairing half = Pairing::kHalf, adjacent = Pairing::kAdjacent;
constexpr Tables none = Tables::kNone, like = Tables::kLikeData, wide = Tables::kFloat32;
constexpr Variant one{};  // For a kernel that has no variants.
constexpr Variant even{}, ragged{0, 0, true}, even_spans{0, 0, false, true},
    ragged_spans{0, 0, true, true};

// clang-format off
inline constexpr List kAll = {
  // Kernel                 Dtypes       Widths        Pairings          Tables              Variants
  {Kernel::kRotate,         {f16, bf16}, {8, 4, 2, 1}, {half, adjacent}, {none, like, wide}, {one}},
  {Kernel::kRotate,         {f32},       {4, 2, 1},    {half, adjacent}, {none, like},       {one}},
  {Kernel::kRotate,         {f64},       {1},          {half, adjacent}, {none, like},       {one}},
  {Kernel::kRotateStaged,   {f16, bf16}, {1},          {half, adjacent}, {none, like, wide}, {one}},
  {Kernel::kSumHeads,       {f16, bf16}, {8, 1},       {half, adjacent}, {like, wide},       {one}},
  {Kernel::kSumHeads,       {f32},       {4, 1},       {half, adjacent}, {like},             {one}},
  {Kernel::kTableGradients, {f16, bf16}, {8, 4, 1},    {half, adjacent}, {like, wide},       {one}},
  {Kernel::kTableGradients, {f32},       {4, 1},       {half, adjacent}, {like},             {one}},
  {Kernel::kTableGradients, {f64},       {1},          {half, adjacent}, {like},             {one}},

  // The norm's variants are {heads, threads}, of which the planner prefers the first among equals.
  // Only backward's with 1024 threads, for long rows, spill.
  {Kernel::kNorm,         {f16, bf16}, {8},    {half, adjacent}, {none},       {{2, 896}, {1, 1024}}},
  {Kernel::kNorm,         {f16, bf16}, {8},    {half, adjacent}, {like},       {{4, 512}, {2, 768}, {1, 1024}}},
  {Kernel::kNorm,         {f16, bf16}, {8},    {half, adjacent}, {wide},       {{4, 512}, {2, 640}, {1, 768}}},
  {Kernel::kNorm,         {f16, bf16}, {4},    {half, adjacent}, {none, wide}, {{4, 768}}},
  {Kernel::kNorm,         {f16, bf16}, {4},    {half, adjacent}, {like},       {{4, 768}, {1, 1024}}},
  {Kernel::kNorm,         {f16, bf16}, {2},    {half, adjacent}, {none},       {{8, 640}}},
  {Kernel::kNorm,         {f16, bf16}, {1},    {half, adjacent}, {none},       {{8, 640}}},
  {Kernel::kNorm,         {f32},       {4},    {half, adjacent}, {none, like}, {{2, 1024}}},
  {Kernel::kNorm,         {f32},       {1},    {half, adjacent}, {none},       {{8, 640}}},
  {Kernel::kNormBackward, {f16, bf16}, {8},    {half, adjacent}, {none, like}, {{1, 512}, {1, 640}, {1, 1024}}},
  {Kernel::kNormBackward, {f16, bf16}, {8},    {half, adjacent}, {wide},       {{1, 512}, {1, 640}}},
  {Kernel::kNormBackward, {f16, bf16}, {4},    {half, adjacent}, {none, wide}, {{4, 512}, {2, 512}}},
  {Kernel::kNormBackward, {f16, bf16}, {4},    {half, adjacent}, {like},       {{4, 512}, {2, 768}, {1, 1024}}},
  {Kernel::kNormBackward, {f16, bf16}, {2},    {half, adjacent}, {none},       {{8, 512}, {4, 512}}},
  {Kernel::kNormBackward, {f16, bf16}, {1},    {half, adjacent}, {none},       {{4, 640}}},
  {Kernel::kNormBackward, {f32},       {4},    {half, adjacent}, {none, like}, {{1, 640}}},
  {Kernel::kNormBackward, {f32},       {1},    {half, adjacent}, {none},       {{4, 512}}},

  {Kernel::kSoftmax,         {f16, bf16}, {8}, {half}, {none}, {even, ragged, even_spans, ragged_spans}},
  {Kernel::kSoftmax,         {f32},       {4}, {half}, {none}, {even, ragged, even_spans, ragged_spans}},
  {Kernel::kSoftmaxBackward, {f16, bf16}, {8}, {half}, {none}, {even, ragged, even_spans, ragged_spans}},
  {Kernel::kSoftmaxBackward, {f32},       {4}, {half}, {none}, {even, ragged, even_spans, ragged_spans}},
  {Kernel::kMaskGradient,    {f16, bf16}, {8}, {half}, {none}, {even, ragged}},
  {Kernel::kMaskGradient,    {f32},       {4}, {half}, {none}, {even, ragged}},
  {Kernel::kSumRows,         {f32, f64},  {1}, {half}, {none}, {one}},
};
// clang-format on
static_assert(kAll.count <= 300, "add no instance without removing one");

}  // namespace instances

inline constexpr const instances::List& kInstances = instances::kAll;

// The instance's place among those of its kernel. Raises if it is not listed.
int IndexOf(const Instance& instance);

}  // namespace fused_rope::plan
