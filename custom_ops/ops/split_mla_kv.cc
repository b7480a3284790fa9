// The keys and values of multi-head latent attention. From kv, [b, s, h, nope + v], and k_rope,
// [b, s, 1, r], it makes k, [b, s, h, nope + r], and v. Its transpose goes the other way.
#include "custom_ops/ops/parts.h"

namespace fused_rope {
namespace {

constexpr Layout kLayout{"bshd", 4, 0, 1, 2};

// Tables are [s, r], [1 or b, s, r] or [1 or b, s, 1, r].
int SeqDimOf(const Shape& table) { return table.rank() == 2 ? 0 : 1; }

Table TableOf(const Tensor& table) {
  const Shape shape{table.dims()};
  return {DataOf(table), shape.rank() == 2 ? 0 : StrideOf(table, 0),
          StrideOf(table, SeqDimOf(shape)), StrideOf(table, shape.rank() - 1)};
}

// From element `from` of each head of x to element `to` of each head of y.
Operand Moving(const Tensor& x, int64_t from, const Tensor& y, int64_t to) {
  const Strides in = kLayout.StridesOf(x), out = kLayout.StridesOf(y);
  return {ElementOf(x, from * in.element), ElementOf(y, to * out.element), in, out,
          static_cast<int>(y.dims()[2])};
}

int64_t Sum(int64_t a, int64_t b) { return IsKnown(a) && IsKnown(b) ? a + b : -1; }
int64_t Rest(int64_t whole, int64_t part) { return IsKnown(whole) ? whole - part : -1; }

class SplitMlaKv : public Op {
 public:
  Attributes DeclareAttributes() override {
    return {{"nope_dim", &nope_}, {"pairing", &pairing_name_}, {"transposed", &transposed_}};
  }

  void CheckShapes(const Inputs& inputs) const override {
    const Input &kv = inputs[0], &second = inputs[1];
    kLayout.CheckOperand(kv, kv);
    const Shape& shape = kv.shape;
    Require(shape[-1] <= kMaxNormWidth && (shape[0] <= 0 || shape[1] <= kMaxTokens / shape[0]),
            kv.name, " must have at most ", kMaxTokens, " tokens and ", kMaxNormWidth,
            " elements in a head, got shape ", shape);
    Require(!IsKnown(shape[-1]) || nope_ <= shape[-1], "nope_dim must lie within ", kv.name,
            "'s last dimension, ", shape[-1], ", got ", nope_);
    const Shape expected = With(shape, transposed_ ? shape[2] : 1, -1);
    Require(MayEqual(second.shape, expected) && second.shape[-1] <= kMaxNormWidth, second.name,
            " must have shape [", shape[0], ", ", shape[1], ", ", expected[2],
            ", width], with a width of at most ", kMaxNormWidth, ", got ", second.shape);
    const int64_t width = transposed_ ? Rest(shape[-1], nope_) : second.shape[-1];
    Require(!IsKnown(width) || (width > 0 && width % 2 == 0), second.name,
            " must have an even width of at least 2, got ", width);
    CheckTable(inputs[2], shape, width);
    RequireSameShape(inputs[2], inputs[3]);
  }

  void CheckDTypes(const Inputs& inputs) const override {
    RequireUpToFloat32(inputs[0]);
    CheckOperandDTypes(inputs, 2);
    CheckAngleDTypes(inputs[0], {&inputs[2], &inputs[3], nullptr, nullptr, nullptr});
  }

  Shapes OutputShapes(const Inputs& inputs) const override {
    const Shape& first = inputs[0].shape;
    return {With(first, first[2], Sum(nope_, inputs[1].shape[-1])),
            With(first, transposed_ ? 1 : first[2], Rest(first[-1], nope_))};
  }

  Alignment Align(const Inputs& inputs) const override {
    const Alignment::Labels tokens{{0, kBatchLabel}, {1, kSeqLabel}};
    Alignment::Labels heads = tokens;
    heads[2] = kFirstHeadsLabel;
    const Shape& table = inputs[2].shape;
    Alignment::Labels of_table{{SeqDimOf(table), kSeqLabel}};
    if (table.rank() > 2 && table[0] != 1) of_table[0] = kBatchLabel;
    if (!transposed_) return {{heads, tokens, of_table, of_table}, {heads, heads}};
    Alignment alignment{{heads, heads, of_table, of_table}, {heads, tokens}};
    alignment.output_sums = {1};
    return alignment;
  }

  void Launch(const Tensors& inputs, Tensors& outputs, const Device& device) const override {
    if (!HasElements(outputs)) return;
    const Tensor &first = inputs[0], &second = inputs[1];
    const int rest = first.dims()[3] - nope_, second_width = second.dims()[3];
    RotateParams rotation{};
    rotation.dtype = DTypeOf(first);
    rotation.batch = first.dims()[0];
    rotation.seq = first.dims()[1];
    rotation.head_dim = rotation.rotary_dim = transposed_ ? rest : second_width;
    rotation.angles = Angles::OfTables(TableOf(inputs[2]), TableOf(inputs[3]), rotation.seq,
                                       inputs[2].dtype() != first.dtype());
    rotation.pairing = pairing_;
    rotation.from_adjacent = from_adjacent_;

    // Both ways, the second input joins the start of the first. Forward turns it in every head.
    NormRotateParams params = NormOf(rotation);
    params.parts[0] = PartOf(Moving(first, 0, outputs[0], 0), nope_);
    params.parts[1] = PartOf(Moving(second, 0, outputs[0], nope_), second_width);
    params.parts[1].rotates = !transposed_;
    rotation.operands[0] = Moving(first, nope_, outputs[1], 0);
    if (!transposed_) params.parts[2] = PartOf(rotation.operands[0], rest);
    if (outputs[0].numel() > 0) device.Run(params);
    if (!transposed_) return;
    rotation.operands[0].heads = first.dims()[2];
    rotation.transposed = true;
    device.Run(SumHeadsParams{rotation});
  }

  std::unique_ptr<Op> Transposed() const override { return WithNegated(&SplitMlaKv::transposed_); }

 private:
  void Parse() override {
    from_adjacent_ = pairing_name_ == "adjacent_to_half";
    pairing_ = from_adjacent_ ? Pairing::kHalf : ParsePairing(pairing_name_);
    Require(nope_ >= 0, "nope_dim must not be negative, got ", nope_);
  }

  static Shape With(const Shape& x, int64_t heads, int64_t width) {
    return {common::make_ddim({x[0], x[1], heads, width})};
  }

  static void CheckTable(const Input& cos, const Shape& kv, int64_t width) {
    const Shape& table = cos.shape;
    const int rank = table.rank();
    Require(rank >= 2 && rank <= 4 && MayEqual(table[SeqDimOf(table)], kv[1]) &&
                MayEqual(table[-1], width) && (rank == 2 || MayBroadcast(table[0], kv[0])) &&
                (rank < 4 || MayEqual(table[2], 1)),
            cos.name,
            " must have shape [seq, width], [1 or batch, seq, width] or [1 or batch, seq, ",
            "1, width] with batch = ", kv[0], ", seq = ", kv[1], " and width = ", width, ", got ",
            table);
  }

  int nope_ = 0;
  std::string pairing_name_ = "adjacent_to_half";  // Or "half", or "adjacent".
  bool transposed_ = false;

  Pairing pairing_{};
  bool from_adjacent_ = false;
};

[[maybe_unused]] const bool kDefined = Define<SplitMlaKv>({"fused_rope_split_mla_kv",
                                                           {"kv", "k_rope"},
                                                           {"cos", "sin"},
                                                           {"k", "v"},
                                                           kLinear | kReadsViews});

}  // namespace
}  // namespace fused_rope
