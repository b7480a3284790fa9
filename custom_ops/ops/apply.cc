// apply_rotary_pos_emb: the rotation of q, or of q and k, by tables that broadcast against them.
// The inputs are the operands, any weights of their norms, and the tables. The tables are constants
// or, in the ops named _learned, variables.
#include <numeric>

#include "custom_ops/ops/broadcast.h"
#include "custom_ops/ops/rotating_op.h"

namespace fused_rope {
namespace {

class Apply : public RotatingOp {
 public:
  Attributes DeclareAttributes() override {
    return WithQkNormAttributes({{"unsqueezes", &unsqueezes_},
                                 {"unsqueeze_dim", &unsqueeze_dim_},
                                 {"pairing", &pairing_.stored},
                                 {"per_pair", &per_pair_},
                                 {"rotary_start", &start_},
                                 {"inverse", &inverse_},
                                 {"transposed", &transposed_}});
  }

  void CheckShapes(const Inputs& inputs) const override {
    const Input &q = inputs[0], &k = inputs[Operands() - 1], &cos = inputs.end()[-2];
    Require(q.shape.rank() == 3 || q.shape.rank() == 4, q.name,
            " must have 3 or 4 dimensions, got shape ", q.shape);
    Require(k.shape.rank() == q.shape.rank() && MayEqual(k.shape[-1], q.shape[-1]) &&
                DimsThatDiffer(q.shape, k.shape).size() <= 1,
            k.name, " must have ", q.name, "'s shape, ", q.shape,
            ", in all but the number of heads, got ", k.shape);
    Require(q.shape[-1] <= kMaxHeadExtent, q.name, " must have at most ", kMaxHeadExtent,
            " elements in a head, got shape ", q.shape);
    RequireSameShape(cos, inputs.back());
    CheckTableAgainst(cos, q);
    CheckTableAgainst(cos, k);
    if (pairing_.refuses_ambiguity) RefuseHalfWidth(cos, q);
    CheckWindow(q, std::max(start_, 0), WidthOf(cos.shape),
                per_pair_ ? "the window, which is twice as wide as sin and cos," : "sin and cos");
    if (Weights() == 0) return;
    const int heads = NormalisedHeadsDim(q.shape, k.shape, cos.shape);
    CheckWeightShapes(inputs, q.shape[heads], k.shape[heads], q.shape[-1]);
  }

  void CheckDTypes(const Inputs& inputs) const override {
    CheckWeightDTypes(inputs);
    CheckOperandDTypes(inputs, Operands());
    CheckAngleDTypes(inputs[0], {&inputs.end()[-2], &inputs.back()});
  }

  // Where k has another number of heads, it keeps its own sharding of them, unless the tables'
  // gradients have to add up the shards of both.
  Alignment Align(const Inputs& inputs) const override {
    const Shape &q = inputs[0].shape, &k = inputs[Operands() - 1].shape,
                &table = inputs.back().shape;
    const Broadcast broadcast = BroadcastOf(table, q);
    Alignment alignment{{}, {Operands(), broadcast.OperandLabels()}};
    for (const int dim : DimsThatDiffer(q, k)) {
      if (LearnsTables()) {
        alignment.pieces[dim] = std::gcd(q[dim], k[dim]);
      } else {
        alignment.outputs[1][dim] = q.rank();  // A label that no other dimension has.
      }
    }
    alignment.inputs = alignment.outputs;
    alignment.inputs.resize(inputs.size(), broadcast.TableLabels());
    if (Weights() > 0) AlignQkNorm(inputs, NormalisedHeadsDim(q, k, table), alignment);
    return alignment;
  }

  void Launch(const Tensors& inputs, Tensors& outputs, const Device& device) const override {
    if (Weights() > 0) return RotatingOp::Launch(inputs, outputs, device);
    if (!HasElements(outputs)) return;
    const Broadcast table = BroadcastOf({inputs.back().dims()}, {inputs[0].dims()});
    Launches each =
        Launches::Choose(inputs[0], {inputs[Operands() - 1].dims()}, table, {&inputs, &outputs});
    for (; each.walk.index < each.count; ++each.walk.index) {
      device.Run(RotationAlong(each, table, inputs, outputs, {}));
    }
  }

  std::unique_ptr<Op> Transposed() const override { return WithNegated(&Apply::transposed_); }

  void LaunchBackward(const Tensors& saved, const Tensors& gradients, Tensors& results,
                      const Device& device) const override {
    if (!LearnsTables()) return RotatingOp::LaunchBackward(saved, gradients, results, device);
    Require(!transposed_, "transposed must be false where the tables get a gradient");
    const Broadcast table = BroadcastOf({saved.back().dims()}, {saved[0].dims()});
    const Scratch scratch = ScratchOn(results[0].place());
    Launches each = Launches::Choose(gradients[0], {gradients.back().dims()}, table,
                                     {&saved, &gradients, &results});
    for (; each.walk.index < each.count; ++each.walk.index) {
      Work work = RotationAlong(each, table, saved, gradients, results);
      work.cos_gradient = table.OfTable(each.walk).ViewOf(results.end()[-2]);
      work.sin_gradient = table.OfTable(each.walk).ViewOf(results.back());
      device.RunBackward(work, scratch);
    }
  }

 private:
  void Parse() override {
    RotatingOp::Parse();
    pairing_.Parse(/*may_be_from_adjacent=*/true, /*may_have_suffix=*/true);
    Require(start_ >= kTrailing, "rotary_start must not be negative, got ", start_);
  }

  bool LearnsTables() const { return schema().constants.empty(); }
  size_t Weights() const override { return LearnsTables() ? 0 : RotatingOp::Weights(); }
  int64_t WidthOf(const Shape& table) const { return table[-1] * (per_pair_ ? 2 : 1); }

  static std::vector<int> DimsThatDiffer(const Shape& q, const Shape& k) {
    std::vector<int> dims;
    for (int dim = 0; dim < q.rank() - 1; ++dim) {
      if (!MayEqual(q[dim], k[dim])) dims.push_back(dim);
    }
    return dims;
  }

  Broadcast BroadcastOf(const Shape& table, const Shape& x) const {
    return {table, x.rank(), unsqueezes_ ? std::optional(unsqueeze_dim_) : std::nullopt};
  }

  // A norm fixes which dimension has the heads: the one where q and k differ, else the one where
  // the tables were unsqueezed, else the last along which they do not change.
  int NormalisedHeadsDim(const Shape& q, const Shape& k, const Shape& table) const {
    for (const int dim : DimsThatDiffer(q, k)) return dim;
    const Broadcast broadcast = BroadcastOf(table, q);
    if (unsqueezes_) return broadcast.unsqueezed();
    int heads = kNoDim;
    for (int dim = 0; dim < q.rank() - 1; ++dim) {
      if (broadcast.ExtentAlong(dim) == 1 && (heads == kNoDim || q[dim] != 1)) heads = dim;
    }
    Require(heads != kNoDim, "sin and cos must be the same for all heads where there are weights, ",
            "got shape ", table, " for ", names()[0], "'s ", q);
    return heads;
  }

  void CheckTableAgainst(const Input& cos, const Input& x) const {
    if (BroadcastOf(cos.shape, x.shape).Fits(x.shape)) return;
    const std::string how =
        unsqueezes_ ? ", with unsqueeze_dim = " + std::to_string(unsqueeze_dim_) + "," : "";
    Raise("sin and cos", how, " must broadcast to ", x.name, "'s shape, ", x.shape,
          ", in all but their last dimension, got shape ", cos.shape);
  }

  void RefuseHalfWidth(const Input& cos, const Input& q) const {
    const int64_t columns = cos.shape[-1], rest = q.shape[-1] - start_;
    Require(columns <= 0 || 2 * columns != rest, "per_pair must be given where sin and cos, ",
            cos.shape, ", are half as wide as the ", rest, " elements of ", q.name,
            "'s heads from rotary_start on. Pass per_pair=True if they hold one entry for each ",
            "pair, or per_pair=False to rotate only ", columns, " elements");
  }

  // For the ops with weights, which are one launch.
  Work RotationOf(const Tensors& inputs, const Tensors& y,
                  const Tensors& x_gradients) const override {
    const Shape q{inputs[0].dims()}, k{inputs[Operands() - 1].dims()}, sin{inputs.back().dims()};
    const Broadcast table = BroadcastOf(sin, q);
    const Launches one = Launches::WithHeadsAlong(NormalisedHeadsDim(q, k, sin), q, table);
    return RotationAlong(one, table, inputs, y, x_gradients);
  }

  Work RotationAlong(const Launches& launch, const Broadcast& table, const Tensors& inputs,
                     const Tensors& y, const Tensors& x_gradients) const {
    const Tensor &q = inputs[0], &cos = inputs.end()[-2], &sin = inputs.back();
    const Walk& walk = launch.walk;
    Work work{};
    work.dtype = DTypeOf(q);
    work.batch = ExtentOf({q.dims()}, walk.batch);
    work.seq = launch.seq;
    work.head_dim = Shape{q.dims()}[-1];
    for (size_t i = 0; i < Operands(); ++i) {
      const Shape x{inputs[i].dims()};
      const int64_t heads = ExtentOf(x, walk.heads);
      Require(heads <= kMaxHeadExtent && work.batch * work.seq <= kMaxTokens, names()[i],
              " must have at most ", kMaxTokens, " tokens and ", kMaxHeadExtent,
              " heads, got shape ", x);
      if (heads == 0) continue;
      work.parts[i] = Part::Of(walk.ViewOf(inputs[i]), walk.ViewOf(y[i]), heads, work.head_dim);
      if (!x_gradients.empty()) work.parts[i].x_gradient = walk.ViewOf(x_gradients[i]);
    }
    work.angles = ReadTables({&cos, &sin}, table.OfTable(walk), work.seq, q.dtype());
    work.angles.per_pair = per_pair_;
    work.angles.negates_sin = inverse_;
    work.pairing = pairing_.kind;
    work.rotary_dim = WidthOf({sin.dims()});
    work.rotary_start = start_ == kTrailing ? work.head_dim - work.rotary_dim : start_;
    work.from_adjacent = pairing_.from_adjacent;
    work.transposed = transposed_;
    return work;
  }

  static constexpr int kTrailing = -1;

  bool unsqueezes_ = false;   // Whether the tables get a dimension of one element,
  int unsqueeze_dim_ = 0;     // and where.
  PairingAttribute pairing_;  // It refuses ambiguity where the caller has left per_pair out.
  bool per_pair_ = false;
  int start_ = 0;  // Where the window starts in the head. With kTrailing it ends with the head.
  bool inverse_ = false;
  bool transposed_ = false;
};

constexpr unsigned kTraits = kReadsViews | kKeepsOrder;

const Schema kOfQ{"fused_rope_apply_q", {"q"}, {"cos", "sin"}, {"q_out"}, kTraits | kLinear};
const Schema kOfQk{
    "fused_rope_apply_qk", {"q", "k"}, {"cos", "sin"}, {"q_out", "k_out"}, kTraits | kLinear};

[[maybe_unused]] const bool kDefined[] = {
    Define<Apply>(kOfQ),
    Define<Apply>(kOfQk),
    Define<Apply>(WithQkNorm(1, kOfQ)),
    Define<Apply>(WithQkNorm(1, kOfQk)),
    Define<Apply>(WithQkNorm(2, kOfQk)),
    Define<Apply>({"fused_rope_apply_q_learned", {"q", "cos", "sin"}, {}, {"q_out"}, kTraits}),
    Define<Apply>(
        {"fused_rope_apply_qk_learned", {"q", "k", "cos", "sin"}, {}, {"q_out", "k_out"}, kTraits}),
};

}  // namespace
}  // namespace fused_rope
