// The one description of an op. Every way of calling it is derived from this: directly, with a
// gradient, in a static program and on distributed tensors.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "custom_ops/core/attribute.h"
#include "custom_ops/core/device.h"
#include "custom_ops/core/errors.h"
#include "custom_ops/core/tensors.h"

namespace fused_rope {

class Op;
using Names = std::vector<std::string>;
using DTypes = std::vector<DataType>;

template <typename T>
std::vector<T> Joined(std::vector<T> first, const std::vector<T>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

enum Trait : unsigned {
  // Its gradient is Op::Transposed, so backward needs none of its variables, and its second
  // derivative is the op itself. That of any other op raises. It must also read views.
  kLinear = 1,
  // It takes any strides. Other ops get contiguous copies.
  kReadsViews = 2,
  // Its outputs are its variables, overwritten.
  kInPlace = 4,
  // In eager mode, each output lies in memory in the order of the variable with its index.
  kKeepsOrder = 8,
};

// Saved programs hold these names and their order, and those of the attributes: never change one.
// An absent gradient breaks backward in static programs, so variables and outputs cannot be
// optional: there is a schema for each number of them.
struct Schema {
  std::string name;
  Names variables;  // The inputs that get gradients.
  Names constants;  // The inputs after those. Optional ones end in kOptional.
  Names outputs;
  unsigned traits = 0;
  Names for_backward = {};  // Further outputs, which only backward reads.

  // Define() sets these two.
  std::unique_ptr<Op> (*make)() = nullptr;
  std::unique_ptr<Op> (*copy)(const Op&) = nullptr;

  bool Has(Trait trait) const { return traits & trait; }
  size_t InputCount() const { return variables.size() + constants.size(); }
  size_t OutputCount() const { return outputs.size() + for_backward.size(); }
  const std::string& InputName(size_t i) const {
    return i < variables.size() ? variables[i] : constants[i - variables.size()];
  }
  bool IsOptional(size_t i) const { return InputName(i).find('@') != std::string::npos; }
};

inline const std::string kOptional = "@OPTIONAL";

// Which dimensions of an op's tensors run along each other. The sharding rule needs no more.
struct Alignment {
  // From a tensor's dimensions to labels of the op's choice. Dimensions with the same label are
  // sharded alike, and those with none are never sharded.
  using Labels = std::map<int, int>;
  std::vector<Labels> inputs;
  std::vector<Labels> outputs;
  // For a label that may be cut only into equal shards of whole pieces: the number of pieces.
  std::map<int, int64_t> pieces = {};
  // A variable's gradient is a sum over the shards of the first input, or of the one given here.
  std::map<size_t, size_t> gradient_sums = {};
  // Outputs that are sums over the shards of the first input.
  std::vector<size_t> output_sums = {};
};

// An op with values for its attributes. It does not change once it is made.
class Op {
 public:
  virtual ~Op() = default;

  // With every attribute at its default, and not parsed.
  static std::unique_ptr<Op> Blank(const Schema& schema) {
    std::unique_ptr<Op> op = schema.make();
    op->schema_ = &schema;
    return op;
  }

  // `set` gives values to those of the attributes that differ from their defaults.
  template <typename Set>
  static std::unique_ptr<Op> Make(const Schema& schema, Set&& set) {
    std::unique_ptr<Op> op = Blank(schema);
    set(op->DeclareAttributes());
    op->Parse();
    for (size_t i = 0; i < schema.InputCount(); ++i) op->names_.push_back(op->InputName(i));
    return op;
  }

  // A copy, with the attributes that `set` changes.
  template <typename Set>
  std::unique_ptr<Op> With(Set&& set) const {
    std::unique_ptr<Op> op = schema_->copy(*this);
    set(op->DeclareAttributes());
    op->Parse();
    return op;
  }

  const Schema& schema() const { return *schema_; }

  // What errors call the inputs. A caller that has other names for them passes those down.
  const Names& names() const { return names_; }
  Names& names() { return names_; }

  // If given, eager outputs lie in memory in the order of these strides, and not in that of their
  // variables. An output with empty strides is contiguous.
  std::vector<common::DDim> output_orders;

  // In the order in which programs store them.
  virtual Attributes DeclareAttributes() { return {}; }

  // These raise ValueError and TypeError. Every input that the schema requires is given.
  virtual void CheckShapes(const Inputs& inputs) const = 0;
  virtual void CheckDTypes(const Inputs& inputs) const = 0;

  // For an op that does not take all of its inputs alike.
  virtual Access AccessTo(size_t /*input*/) const {
    return schema_->Has(kReadsViews) ? Access::kView : Access::kContiguous;
  }

  // The methods below may rely on those checks. Outputs include the ones for backward. By
  // default each has the shape of the input with its index.
  virtual Shapes OutputShapes(const Inputs& inputs) const;
  virtual DTypes OutputDTypes(DataType of_first_input) const {
    return DTypes(schema_->outputs.size(), of_first_input);
  }
  virtual Alignment Align(const Inputs& inputs) const = 0;

  // Fills the outputs. Those for backward are left out if no backward will run. Any tensor may be
  // empty. Whatever it raises, it raises before it writes.
  virtual void Launch(const Tensors& inputs, Tensors& outputs, const Device& device) const = 0;

  // A linear op has this. The result takes the outputs' gradients in place of the variables.
  virtual std::unique_ptr<Op> Transposed() const;

  // Any other op with variables has this. `saved` holds the inputs, then the outputs for backward.
  // It fills `results`, the variables' gradients. Not every output is empty.
  virtual void LaunchBackward(const Tensors& saved, const Tensors& gradients, Tensors& results,
                              const Device& device) const;

 protected:
  // Checks the attributes, and derives from them what the methods above need.
  virtual void Parse() {}

  // What errors call an input. Override it where the schema's name would tell the user nothing.
  virtual std::string InputName(size_t i) const;

  // A copy with this flag negated, which is what Transposed usually returns.
  template <typename Subclass>
  std::unique_ptr<Op> WithNegated(bool Subclass::* flag) const {
    std::unique_ptr<Op> op = schema_->copy(*this);
    static_cast<Subclass&>(*op).*flag ^= true;
    return op;
  }

 private:
  const Schema* schema_ = nullptr;
  Names names_;
};

// Every op. Each one's source file adds to this while the library loads.
std::deque<Schema>& Schemas();
const Schema& SchemaNamed(const std::string& name);

template <typename T>
bool Define(Schema schema) {
  // The hook that takes strided gradients also carries the history of higher derivatives.
  Require(!schema.Has(kLinear) || schema.Has(kReadsViews), schema.name, " needs kReadsViews");
  schema.make = []() -> std::unique_ptr<Op> { return std::make_unique<T>(); };
  schema.copy = [](const Op& op) -> std::unique_ptr<Op> {
    return std::make_unique<T>(static_cast<const T&>(op));
  };
  Schemas().push_back(std::move(schema));
  return true;
}

// Raises unless the inputs that the schema requires are given, and their shapes agree.
void CheckShapes(const Op& op, const Inputs& inputs);

// An undefined tensor is an input that was left out.
Inputs InputsOf(const Op& op, const Tensors& tensors);

}  // namespace fused_rope
