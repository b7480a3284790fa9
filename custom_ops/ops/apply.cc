// apply_rotary_pos_emb: the rotation of q, or of q and k, by tables that broadcast against them.
// The tables come last. They are constants or, in the ops named _learned, variables.
#include <numeric>

#include "custom_ops/ops/ambiguity.h"
#include "custom_ops/ops/normalised.h"
#include "custom_ops/ops/walk.h"

namespace fused_rope {
namespace {

using OwnDims = std::array<int, kLeadingDims>;

OwnDims DimsOfOperand(int rank) { return {rank - 4, rank - 3, rank - 2}; }

class Apply : public Op {
 public:
  Attributes DeclareAttributes() override {
    return {{"unsqueezes", &unsqueezes_}, {"unsqueeze_dim", &unsqueeze_dim_},
            {"pairing", &pairing_name_},  {"per_pair", &per_pair_},
            {"rotary_start", &start_},    {"inverse", &inverse_},
            {"transposed", &transposed_}};
  }

  void CheckShapes(const Inputs& inputs) const override {
    const Input &q = inputs[0], &k = inputs[Operands() - 1], &cos = inputs[Operands()];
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
    if (refuses_ambiguity_) RefuseHalfWidth(cos, q);
    CheckWindow(q, std::max(start_, 0), WidthOf(cos.shape),
                per_pair_ ? "the window, which is twice as wide as sin and cos," : "sin and cos");
  }

  void CheckDTypes(const Inputs& inputs) const override {
    CheckOperandDTypes(inputs, Operands());
    CheckAngleDTypes(inputs[0], {&inputs[Operands()], &inputs.back(), nullptr, nullptr, nullptr});
  }

  Shapes OutputShapes(const Inputs& inputs) const override {
    return FirstShapes(inputs, Operands());
  }

  // A dimension's label is its index in q. Where k has another number of heads, it keeps its own
  // sharding of them, unless the tables' gradients have to add up the shards of both.
  Alignment Align(const Inputs& inputs) const override {
    const Shape &q = inputs[0].shape, &k = inputs[Operands() - 1].shape,
                &table = inputs.back().shape;
    const OwnDims in_q = DimsOfOperand(q.rank()), in_table = DimsOfTable(table.rank());
    Alignment::Labels of_q, of_table;
    for (int i = kLeadingDims + 1 - q.rank(); i < kLeadingDims; ++i) {
      of_q[in_q[i]] = in_q[i];
      if (in_table[i] >= 0 && table[in_table[i]] != 1) of_table[in_table[i]] = in_q[i];
    }
    Alignment alignment{{}, {Operands(), of_q}};
    for (const int dim : DimsThatDiffer(q, k)) {
      if (!schema().constants.empty()) {
        alignment.outputs[1][dim] = kLeadingDims;
      } else {
        alignment.pieces[dim] = std::gcd(q[dim], k[dim]);
      }
    }
    alignment.inputs = Joined(alignment.outputs, {of_table, of_table});
    return alignment;
  }

  void Launch(const Tensors& inputs, Tensors& outputs, const Device& device) const override {
    const std::vector<Aligned> in = AlignAll(inputs), out = AlignAll(outputs);
    if (!in[0].data && !in[Operands() - 1].data) return;
    const Walk walk(in[0], in[Operands() - 1], in.back(), Joined(in, out));
    for (int64_t launch = 0; launch < walk.launches(); ++launch) {
      device.Run(ParamsOf(inputs, in, out, walk, launch));
    }
  }

  std::unique_ptr<Op> Transposed() const override { return WithNegated(&Apply::transposed_); }

  void LaunchBackward(const Tensors& saved, const Tensors& gradients, Tensors& results,
                      const Device& device) const override {
    Require(!transposed_, "transposed must be false where the tables get a gradient");
    const Tensors inputs = Joined(gradients, {saved.end() - 2, saved.end()});
    const std::vector<Aligned> x = AlignAll(saved), in = AlignAll(inputs), out = AlignAll(results);
    const Walk walk(in[0], in[Operands() - 1], in.back(), Joined(Joined(in, out), x));
    const Strides of_gradient = walk.StridesOf(out.back());
    const Scratch scratch = ScratchOn(results[0].place());
    for (int64_t launch = 0; launch < walk.launches(); ++launch) {
      TableGradientParams params{ParamsOf(inputs, in, out, walk, launch),
                                 {},
                                 {},
                                 walk.DataOf(out[Operands()], launch),
                                 walk.DataOf(out.back(), launch),
                                 of_gradient.batch,
                                 of_gradient.seq};
      params.rotation.transposed = true;
      for (size_t i = 0; i < Operands(); ++i) {
        params.x[i] = walk.DataOf(x[i], launch);
        params.x_strides[i] = walk.StridesOf(x[i]);
      }
      device.RunBackward(params, scratch);
    }
  }

 protected:
  void Parse() override {
    const auto pairing = PairingAttribute::Of(pairing_name_);
    refuses_ambiguity_ = pairing.refuses_ambiguity;
    from_adjacent_ = pairing.name == "adjacent_to_half";
    pairing_ = from_adjacent_ ? Pairing::kHalf : ParsePairing(pairing.name);
    Require(start_ >= kTrailing, "rotary_start must not be negative, got ", start_);
  }

  // Where q and k differ, else where the tables were unsqueezed, else the last that shares them.
  int HeadsDim(const Inputs& inputs) const {
    const Shape &q = inputs[0].shape, &table = inputs.back().shape;
    for (const int dim : DimsThatDiffer(q, inputs[Operands() - 1].shape)) return dim;
    if (unsqueezes_) return InsertedDim(table.rank()) + q.rank() - (table.rank() + 1);
    int heads = -1;
    for (int dim = 0; dim < q.rank() - 1; ++dim) {
      const int own = dim - (q.rank() - table.rank());
      if ((own < 0 || table[own] == 1) && (heads < 0 || q[dim] != 1)) heads = dim;
    }
    Require(heads >= 0, "sin and cos must be the same for all heads where there are weights, got ",
            "shape ", table, " for ", inputs[0].name, "'s ", q);
    return heads;
  }

  // The one launch that has HeadsDim for its heads.
  RotateParams Plan(const Tensors& inputs, const Tensors& outputs) const {
    Inputs shapes;
    for (const Tensor& x : inputs) shapes.push_back({"q", true, {x.dims()}, x.dtype()});
    const std::vector<Aligned> in = AlignAll(inputs);
    const Walk walk(in[0], in.back(), HeadsDim(shapes) + kLeadingDims + 1 - shapes[0].shape.rank());
    return ParamsOf(inputs, in, AlignAll(outputs), walk, 0);
  }

 private:
  size_t Operands() const { return schema().outputs.size(); }
  int64_t WidthOf(const Shape& table) const { return table[-1] * (per_pair_ ? 2 : 1); }

  static std::vector<int> DimsThatDiffer(const Shape& q, const Shape& k) {
    std::vector<int> dims;
    for (int dim = 0; dim < q.rank() - 1; ++dim) {
      if (!MayEqual(q[dim], k[dim])) dims.push_back(dim);
    }
    return dims;
  }

  // Where the dimension of one element goes. Without one, that is in front, where it is harmless.
  int64_t InsertedDim(int rank) const {
    return !unsqueezes_         ? 0
           : unsqueeze_dim_ < 0 ? int64_t{unsqueeze_dim_} + rank + 1
                                : unsqueeze_dim_;
  }

  OwnDims DimsOfTable(int rank) const {
    OwnDims dims;
    for (int i = 0; i < kLeadingDims; ++i) {
      const int unsqueezed = rank - kLeadingDims + i;
      dims[i] =
          unsqueezed == InsertedDim(rank) ? -1 : unsqueezed - (unsqueezed > InsertedDim(rank));
    }
    return dims;
  }

  void CheckTableAgainst(const Input& cos, const Input& x) const {
    const int rank = cos.shape.rank();
    const std::string how =
        unsqueezes_ ? ", with unsqueeze_dim = " + std::to_string(unsqueeze_dim_) + "," : "";
    bool broadcasts =
        InsertedDim(rank) >= 0 && InsertedDim(rank) < rank && rank + unsqueezes_ <= x.shape.rank();
    const OwnDims in_table = DimsOfTable(rank), in_x = DimsOfOperand(x.shape.rank());
    for (int i = 0; broadcasts && i < kLeadingDims; ++i) {
      broadcasts = in_table[i] < 0 || MayBroadcast(cos.shape[in_table[i]], x.shape[in_x[i]]);
    }
    Require(broadcasts, "sin and cos", how, " must broadcast to ", x.name, "'s shape, ", x.shape,
            ", in all but their last dimension, got shape ", cos.shape);
  }

  void RefuseHalfWidth(const Input& cos, const Input& q) const {
    const int64_t columns = cos.shape[-1], rest = q.shape[-1] - start_;
    Require(columns <= 0 || 2 * columns != rest, "per_pair must be given where sin and cos, ",
            cos.shape, ", are half as wide as the ", rest, " elements of ", q.name,
            "'s heads from rotary_start on. Pass per_pair=True if they hold one entry for each ",
            "pair, or per_pair=False to rotate only ", columns, " elements");
  }

  // The operands, and then the tables if there are any.
  std::vector<Aligned> AlignAll(const Tensors& tensors) const {
    std::vector<Aligned> all;
    for (const Tensor& tensor : tensors) {
      const int rank = tensor.dims().size();
      const bool is_table = all.size() >= Operands();
      all.push_back(Aligned::Of(tensor, is_table ? DimsOfTable(rank) : DimsOfOperand(rank)));
    }
    return all;
  }

  RotateParams ParamsOf(const Tensors& inputs, const std::vector<Aligned>& in,
                        const std::vector<Aligned>& out, const Walk& walk, int64_t launch) const {
    const Tensor &q = inputs[0], &sin = inputs.back();
    RotateParams params{};
    for (size_t i = 0; i < Operands(); ++i) {
      Require(walk.HeadsOf(in[i]) <= kMaxHeadExtent && walk.batch() * walk.seq() <= kMaxTokens,
              names()[i], " must have at most ", kMaxTokens, " tokens and ", kMaxHeadExtent,
              " heads, got shape ", Shape{inputs[i].dims()});
      params.operands[i] = {walk.DataOf(in[i], launch), walk.DataOf(out[i], launch),
                            walk.StridesOf(in[i]), walk.StridesOf(out[i]),
                            static_cast<int>(walk.HeadsOf(in[i]))};
    }
    const auto table_of = [&](const Aligned& table) {
      const Strides strides = walk.StridesOf(table);
      return Table{walk.DataOf(table, launch), strides.batch, strides.seq, strides.element};
    };
    params.dtype = DTypeOf(q);
    params.batch = walk.batch();
    params.seq = walk.seq();
    params.head_dim = Shape{q.dims()}[-1];
    params.angles = Angles::OfTables(table_of(in[Operands()]), table_of(in.back()), walk.seq(),
                                     sin.dtype() != q.dtype());
    params.angles.per_pair = per_pair_;
    params.angles.negates_sin = inverse_;
    params.pairing = pairing_;
    params.rotary_dim = WidthOf({sin.dims()});
    params.rotary_start = start_ == kTrailing ? params.head_dim - params.rotary_dim : start_;
    params.from_adjacent = from_adjacent_;
    params.transposed = transposed_;
    return params;
  }

  static constexpr int kTrailing = -1;

  bool unsqueezes_ = false;            // Whether the tables get a dimension of one element,
  int unsqueeze_dim_ = 0;              // and where.
  std::string pairing_name_ = "half";  // Or "adjacent", or "adjacent_to_half".
  bool per_pair_ = false;
  int start_ = 0;  // Of the window in the head. kTrailing: so that both end together.
  bool inverse_ = false;
  bool transposed_ = false;

  Pairing pairing_{};
  bool from_adjacent_ = false;
  bool refuses_ambiguity_ = false;  // The caller has left per_pair out.
};

constexpr unsigned kTraits = kReadsViews | kKeepsOrder;

const Schema kOfQ{"fused_rope_apply_q", {"q"}, {"cos", "sin"}, {"q_out"}, kTraits | kLinear};
const Schema kOfQk{
    "fused_rope_apply_qk", {"q", "k"}, {"cos", "sin"}, {"q_out", "k_out"}, kTraits | kLinear};

[[maybe_unused]] const bool kDefined[] = {
    Define<Apply>(kOfQ),
    Define<Apply>(kOfQk),
    Define<Normalised<Apply>>(WithWeights(1, kOfQ)),
    Define<Normalised<Apply>>(WithWeights(1, kOfQk)),
    Define<Normalised<Apply>>(WithWeights(2, kOfQk)),
    Define<Apply>({"fused_rope_apply_q_learned", {"q", "cos", "sin"}, {}, {"q_out"}, kTraits}),
    Define<Apply>(
        {"fused_rope_apply_qk_learned", {"q", "k", "cos", "sin"}, {}, {"q_out", "k_out"}, kTraits}),
};

}  // namespace
}  // namespace fused_rope
