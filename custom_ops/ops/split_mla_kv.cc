// The keys and values of multi-head latent attention. From kv, [b, s, h, nope + v], and k_rope,
// [b, s, 1, r], it makes k, [b, s, h, nope + r], and v. Its transpose goes the other way.
// The tables are [s, r], [1 or b, s, r] or [1 or b, s, 1, r].
#include "custom_ops/ops/rotation.h"

namespace fused_rope {
namespace {

constexpr Layout kLayout{{0, 1, 2}, "bshd", 4};

// Each head of x, from its element `start` on.
View HeadsFrom(const Tensor& x, int64_t start) {
  const Strides strides = kLayout.ViewOf(x).strides;
  return {ElementOf(x, start * strides.element), strides};
}

// These keep an unknown extent unknown.
int64_t Sum(int64_t a, int64_t b) { return IsKnown(a) && IsKnown(b) ? a + b : -1; }
int64_t Rest(int64_t whole, int64_t part) { return IsKnown(whole) ? whole - part : -1; }

class SplitMlaKv : public Op {
 public:
  Attributes DeclareAttributes() override {
    return {{"nope_dim", &nope_}, {"pairing", &pairing_.stored}, {"transposed", &transposed_}};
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
    CheckAngleDTypes(inputs[0], {&inputs[2], &inputs[3]});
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
    Alignment::Labels of_table{{WalkOfRows(table).seq, kSeqLabel}};
    if (table.rank() > 2 && table[0] != 1) of_table[0] = kBatchLabel;
    if (!transposed_) return {{heads, tokens, of_table, of_table}, {heads, heads}};
    Alignment alignment{{heads, heads, of_table, of_table}, {heads, tokens}};
    alignment.output_sums = {1};
    return alignment;
  }

  void Launch(const Tensors& inputs, Tensors& outputs, const Device& device) const override {
    if (!HasElements(outputs)) return;
    const Tensor &first = inputs[0], &second = inputs[1];
    const int heads = first.dims()[2], rest = first.dims()[3] - nope_,
              second_width = second.dims()[3];
    Work work{};
    work.dtype = DTypeOf(first);
    work.batch = first.dims()[0];
    work.seq = first.dims()[1];
    work.head_dim = work.rotary_dim = transposed_ ? rest : second_width;
    work.angles = ReadTables({&inputs[2], &inputs[3]}, WalkOfRows({inputs[2].dims()}), work.seq,
                             first.dtype());
    work.pairing = pairing_.kind;
    work.from_adjacent = pairing_.from_adjacent;

    // Both ways, the first output is the start of the first input and then the second input, and
    // the second output comes from the rest of the first input. In forward that rest is only
    // copied, and the second input is rotated into every head.
    const View rest_of_first = HeadsFrom(first, nope_), second_output = HeadsFrom(outputs[1], 0);
    work.parts[0] = Part::Of(HeadsFrom(first, 0), HeadsFrom(outputs[0], 0), heads, nope_);
    work.parts[1] =
        Part::Of(HeadsFrom(second, 0), HeadsFrom(outputs[0], nope_), heads, second_width);
    if (!transposed_) work.parts[2] = Part::Of(rest_of_first, second_output, heads, rest);
    work.parts[0].rotates = work.parts[2].rotates = false;
    work.parts[1].rotates = !transposed_;
    if (outputs[0].numel() > 0) device.Run(work);
    if (!transposed_) return;

    // The sum of no heads must still be written, so this part keeps its y even then.
    work.parts[0] = Part::Of(rest_of_first, second_output, std::max(heads, 1), rest);
    work.parts[0].heads = heads;
    work.parts[1] = {};
    work.transposed = true;
    device.SumHeads(work);
  }

  std::unique_ptr<Op> Transposed() const override { return WithNegated(&SplitMlaKv::transposed_); }

 private:
  void Parse() override {
    pairing_.Parse(/*may_be_from_adjacent=*/true, /*may_have_suffix=*/false);
    Require(nope_ >= 0, "nope_dim must not be negative, got ", nope_);
  }

  static Shape With(const Shape& x, int64_t heads, int64_t width) {
    return {common::make_ddim({x[0], x[1], heads, width})};
  }

  static void CheckTable(const Input& cos, const Shape& kv, int64_t width) {
    const Shape& table = cos.shape;
    const int rank = table.rank();
    Require(rank >= 2 && rank <= 4 && MayEqual(table[WalkOfRows(table).seq], kv[1]) &&
                MayEqual(table[-1], width) && (rank == 2 || MayBroadcast(table[0], kv[0])) &&
                (rank < 4 || MayEqual(table[2], 1)),
            cos.name,
            " must have shape [seq, width], [1 or batch, seq, width] or [1 or batch, seq, ",
            "1, width] with batch = ", kv[0], ", seq = ", kv[1], " and width = ", width, ", got ",
            table);
  }

  int nope_ = 0;
  PairingAttribute pairing_{"adjacent_to_half"};
  bool transposed_ = false;
};

[[maybe_unused]] const bool kDefined = Define<SplitMlaKv>({"fused_rope_split_mla_kv",
                                                           {"kv", "k_rope"},
                                                           {"cos", "sin"},
                                                           {"k", "v"},
                                                           kLinear | kReadsViews});

}  // namespace
}  // namespace fused_rope
