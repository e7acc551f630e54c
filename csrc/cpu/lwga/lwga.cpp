// LWGA in inference, as one call that chains the kernels of its operations. On small maps Python's share of a dozen
// separate calls rivals their arithmetic. Everything between the input and the result lies in scratch memory.
#include <string_view>

#include "cpu/activation.h"
#include "cpu/parallel.h"

namespace sb {
namespace {

enum class Mode { kConv, kPooled, kFull };  // in the order of MODES in steelblocks/ops/lwga/lwga.py
constexpr size_t kArity = 3 + 6 + 47;       // the input, the result and the mode; each norm's eps; the layers' tensors
const Tensor kNone;

// Calls a kernel as Python would, so that it checks these arguments like any others.
template <class... Values>
void call(std::string_view name, const Values&... values) {
  const auto wrap = [](const auto& value) {
    using Value = std::decay_t<decltype(value)>;
    if constexpr (std::is_base_of_v<Tensor, Value>) return Argument{Argument::Kind::kTensor, value};
    else if constexpr (std::is_floating_point_v<Value>) return Argument{Argument::Kind::kReal, {}, 0, value};
    else return Argument{Argument::Kind::kInteger, {}, Index(value)};
  };
  const Argument arguments[] = {wrap(values)...};
  for (const Kernel& kernel : kernels())
    if (kernel.name == name && kernel.arity == sizeof...(values)) return void(kernel.call(arguments));
  throw std::logic_error("LWGA calls a kernel that does not exist");
}

Tensor view_of(float* data, Shape s, Index pitch) {
  return {data, DType::kFloat32, 4, {s.n, s.c, s.h, s.w}, {s.h * s.w * pitch, 1, s.w * pitch, pitch}};
}

// A channels-last map in scratch memory.
struct Map : Scratch<>, Tensor {
  explicit Map(Shape s) : Scratch<>(s.pixels() * s.c), Tensor(view_of(data(), s, s.c)) {}
  Map(Shape s, Index channels) : Map({s.n, channels, s.h, s.w}) {}
};

// Contiguous scratch memory, for what kernels keep for backward.
struct Spare : Scratch<>, Tensor {
  Spare(Index a, Index b, Index c)
      : Scratch<>(a * b * c), Tensor{data(), DType::kFloat32, 3, {a, b, c}, {b * c, c, 1}} {}
};

struct Conv {
  const Tensor &weight, &bias;

  void operator()(const Tensor& input, const Tensor& result, Activation activation = Activation::kNone,
                  const Tensor& skip = kNone, Index dilation = 1) const {
    const Index padding = dilation * (weight.shape().h - 1) / 2;
    call("conv_forward", input, weight, bias, skip, result, activation, 1, 1, padding, padding, dilation, dilation);
  }
};

struct Norm {
  const Tensor &weight, &bias, &mean, &variance;
  double eps;

  void in_place(const Tensor& map, Activation activation = Activation::kNone) const {
    const Spare statistics(1, 2, map.shape().c);
    call("norm_act_forward", map, weight, bias, mean.required(), variance, eps, kNone, kNone, kNone, kNone, kNone, 0.0,
         kNone, kNone, kNone, kNone, kNone, 0.0, statistics, activation, kNone, map);
  }
};

// Hands out the layers in order.
struct Layers {
  const Argument *eps, *tensors;

  const Tensor& tensor() { return (tensors++)->as<Tensor>(); }
  Conv conv() { return {tensor(), tensor()}; }
  Norm norm() { return {tensor(), tensor(), tensor(), tensor(), (eps++)->as<double>()}; }
};

struct Mlp {
  const Tensor& expand;
  Norm norm;
  const Tensor& reduce;

  explicit Mlp(Layers& layers) : expand(layers.tensor()), norm(layers.norm()), reduce(layers.tensor()) {}
  // With no skip it is the point gate.
  void operator()(const Tensor& a, const Tensor& b, const Tensor& c, const Tensor& d, const Tensor& skip,
                  const Norm& outer, const Tensor& result) const {
    call("pixel_mlp_forward", a, b, c, d, expand, reduce, norm.weight, norm.bias, norm.mean.required(), norm.variance,
         norm.eps, Spare(1, 2, expand.shape().n), !skip, skip, outer.weight, outer.bias, outer.mean, outer.variance,
         outer.eps, result);
  }
};

void strip_gate(const Tensor& x, Layers& layers, const Tensor& result) {
  const Shape s = x.shape(), coarse{s.n, s.c, ceil_div<Index>(s.h, 3), ceil_div<Index>(s.w, 3)};
  const Map gate(coarse);
  call("strip_filter", x, layers.tensor(), Map(coarse), gate);
  layers.norm().in_place(gate, Activation::kSigmoid);
  call("apply_coarse_gate", x, gate, result);
}

void self_attention(const Tensor& x, Layers& layers, const Tensor& skip, const Tensor& result) {
  const Shape s = x.shape();
  const Map qkv(s, 3 * s.c), mixed(s);
  layers.conv()(x, qkv);
  call("attention_forward", qkv, mixed, Spare(s.n * s.c / 4, 5, s.h * s.w));
  layers.conv()(mixed, result, Activation::kNone, skip);
}

void selective_kernel(const Tensor& x, Layers& layers, const Tensor& result) {
  const Shape s = x.shape();
  const Map features(s), near(s), far(s), narrow_near(s, s.c / 2), narrow_far(s, s.c / 2), blended(s, s.c / 2);
  layers.conv()(x, features, Activation::kGelu);
  layers.conv()(features, near);
  layers.conv()(near, far, Activation::kNone, kNone, 3);
  layers.conv()(near, narrow_near);
  layers.conv()(far, narrow_far);
  const Conv select = layers.conv();
  call("blend_forward", narrow_near, narrow_far, select.weight, select.bias, Spare(s.n, 4, s.h * s.w), blended);
  layers.conv()(blended, near);
  parallel_ranges(features.count(), features.count() / 4, [&](Range run) {
    for (Index i = run.begin; i < run.end; ++i) near.data()[i] *= features.data()[i];
  });
  layers.conv()(near, result);
}

void context(Mode mode, const Tensor& x, Layers& layers, const Tensor& result) {
  const Norm norm = layers.norm();
  if (mode == Mode::kFull) return self_attention(x, layers, x, result), norm.in_place(result);
  const Shape s = x.shape(), half{s.n, s.c, std::max<Index>(1, s.h / 2), std::max<Index>(1, s.w / 2)};
  const Map pooled(half), values(half);
  call("read_at_maxima", x, x, pooled);
  if (mode == Mode::kConv) selective_kernel(pooled, layers, values);
  else self_attention(pooled, layers, kNone, values), norm.in_place(values);
  call("add_at_maxima", x, values, true, result);
  if (mode == Mode::kConv) norm.in_place(result);
}

Index lwga_forward(const Argument* arguments) {
  const Tensor &input = arguments[0].as<Tensor>(), &result = arguments[1].as<Tensor>();
  const Image<float> x = input.image();
  require(x.pixels() > 0 && x.c > 0 && x.c % 16 == 0, "expected a map with elements and a multiple of 16 channels");
  const Shape group{x.n, x.c / 4, x.h, x.w};
  const auto quarter = [&](Index index) { return view_of(x.data + index * group.c, group, x.pitch); };
  Layers layers{arguments + 3, arguments + 9};
  const Mlp point_mlp(layers), mixer(layers);
  const Norm outer = layers.norm();
  const Map point(group), local(group), medium(group), global(group);
  point_mlp(quarter(0), kNone, kNone, kNone, kNone, outer, point);
  layers.conv()(quarter(1), local);
  layers.norm().in_place(local, Activation::kGelu);
  strip_gate(quarter(2), layers, medium);
  context(arguments[2].as<Mode>(), quarter(3), layers, global);
  mixer(point, local, medium, global, input, outer, result);
  return 0;
}
[[maybe_unused]] const bool lwga_forward_added = (kernels().push_back({"lwga_forward", kArity, lwga_forward}), true);

}  // namespace
}  // namespace sb
