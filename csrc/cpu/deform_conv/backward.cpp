// Deformable convolution, backward; sampler.h has the layout.
//
// From the gradient of each sample (the output's gradient times the weights) come two kinds of work. Gathering reads
// the input, for the offsets', the mask's and the weights' gradients, and is divided by output pixel. Scattering adds
// into the input's gradient, and is divided by image and slab, so no two threads write the same memory and the sums are
// repeatable. Where whole images divide evenly among the threads, or the weights outweigh the maps, grouped
// weights do both in one pass.
#include "cpu/deform_conv/sampler.h"
#include "cpu/matmul.h"
#include "cpu/partial_sums.h"

namespace sb {
namespace {

// The gradients to compute; the others are null. The weights' is O×taps×(C/groups).
struct Targets {
  StridedValues input;
  Flat offset, mask;
  float* weight;
  bool positions() const { return offset || mask; }
  bool gathers() const { return positions() || weight; }
};

// One thread's buffers, and its work on one slab of channels at a time.
class Worker {
 public:
  Worker(const Deformation& d, const FlatValues& grad, const Targets& to, Index width)
      : d_(d),
        grad_(grad),
        to_(to),
        width_(width),
        step_(d.tile_pixels()),
        outputs_(d.group_outputs()),
        samples_(d),
        input_(d.input, to.gathers() ? width : 0),
        input_grad_(d.input, to.input ? width : 0),
        position_grads_(3 * samples_.size, 0.0f),
        weights_(d.taps * (d.is_depthwise() ? kSlabChannels
                                            : 2 * (width + ceil_div(width, d.weight.c) * kLanes + kLanes) * outputs_)),
        filter_grads_(d.is_depthwise() ? d.taps * kSlabChannels : 0),
        columns_(d.is_depthwise() ? step_ * kSlabChannels : step_ * d.taps * width + kLanes, 0.0f) {}

  void take_channels(Range channels) {
    channels_ = channels;
    if (d_.is_depthwise()) return load_filters(d_, channels, weights_);
    packed_.clear();
    if (!to_.input && !to_.positions()) return;
    float* next = weights_;
    for_groups(channels, d_.weight.c, [&](Index group, Range part) {
      const Flat& w = d_.weight;
      const Weights transposed{
          w.at(group * outputs_, part.begin % w.c, 0), part.size(), w.c_step, outputs_, w.n_step, d_.taps, w.step};
      // A pair of rows must not straddle two taps.
      packed_.push_back(pack_rounded(transposed, outputs_ % 2 ? Product::kFloat32 : d_.product, next));
      next += transposed.packed_size();
    });
  }

  // Scattering needs all the pixels of the image.
  void run(Index image, Range pixels) {
    if (to_.gathers()) input_.reset(&d_.input, image, channels_);
    if (to_.input) input_grad_.reset(nullptr, image, channels_);
    if (d_.is_depthwise()) {
      zero_floats(filter_grads_, d_.taps * kSlabChannels);
      for_blocks(pixels, step_, [&](Range tile) {
        d_.read(grad_, image, channels_, tile, columns_, 1, kSlabChannels);
        sweep<true>(image, tile);
      });
      for (Index c = 0; c < channels_.size() && to_.weight; ++c)
        for (Index t = 0; t < d_.taps; ++t)
          to_.weight[(channels_.begin + c) * d_.taps + t] += filter_grads_[t * kSlabChannels + c];
    } else {
      for_blocks(pixels, step_, [&](Range tile) { run_grouped(image, tile); });
    }
    if (to_.input) input_grad_.copy_to(to_.input);
  }

 private:
  // The columns, pixel×tap×channel, first hold the samples' gradients; gathering replaces each by the sample itself.
  void run_grouped(Index image, Range tile) {
    const Index row = d_.taps * width_, group_channels = d_.weight.c;
    const auto for_products = [&](auto body) {
      for_groups(channels_, group_channels, [&](Index group, Range part) {
        for (Index t = 0; t < d_.taps; ++t)
          body(group, part, t, Block{columns_ + t * width_ + part.begin - channels_.begin, row});
      });
    };
    // The output's gradient, from the first group in the slab on.
    const Index first_group = channels_.begin / group_channels;
    const Range outputs{first_group * outputs_, ceil_div(channels_.end, group_channels) * outputs_};
    const Values stored = grad_.at(image, outputs.begin, tile.begin);
    const Scratch<> widened(stored.is_bfloat16 ? tile.size() * outputs.size() : 0);
    if (stored.is_bfloat16) d_.read(grad_, image, outputs, tile, widened, 1, outputs.size());
    const auto grad_of = [&](Index group) {
      const Index skipped = (group - first_group) * outputs_;
      return stored.is_bfloat16 ? Block{widened + skipped, outputs.size()}
                                : Block{static_cast<float*>(stored.address) + skipped, grad_.step};
    };
    if (!packed_.empty())
      for_products([&](Index group, Range part, Index t, Block columns) {
        const Right& weights = packed_[group - first_group];
        const Index rows_of_a_tap = weights.product == Product::kBFloat16 ? outputs_ / 2 : outputs_;
        multiply_rounded(tile.size(), part.size(), grad_of(group), outputs_, weights.from_row(t * rows_of_a_tap),
                         {columns.data, row});
      });
    sweep<false>(image, tile);
    if (to_.weight)
      for_products([&](Index group, Range part, Index t, Block columns) {
        float* const sums =
            to_.weight + (group * outputs_ * d_.taps + t) * group_channels + part.begin % group_channels;
        add_outer(outputs_, part.size(), grad_of(group), columns, tile.size(), d_.product,
                  {sums, d_.taps * group_channels});
      });
  }

  template <bool Depthwise>
  void sweep(Index image, Range tile) {
    const Index taps = d_.taps, group_channels = d_.offset_group_channels();
    for_groups(channels_, group_channels, [&](Index group, Range part) {
      samples_.locate(image, group, tile);
      if (to_.input) {
        input_grad_.reach(samples_.rows);
        with_span(part.size(), [&](auto span) { scatter<Depthwise>(part.begin, tile.size(), span); });
      }
      if (!to_.gathers()) return;
      // An offset group that began in an earlier slab goes on from that slab's sums.
      const auto move = [&](auto copy) {
        if (to_.offset)
          copy(to_.offset, image, {2 * group * taps, 2 * (group + 1) * taps}, tile, position_grads_, step_, 1);
        if (to_.mask)
          copy(to_.mask, image, {group * taps, (group + 1) * taps}, tile, position_grads_ + 2 * samples_.size, step_,
               1);
      };
      if (part.begin % group_channels) move(Deformation::read);
      else zero_floats(position_grads_, 3 * samples_.size);
      input_.reach(samples_.rows);
      with_span(part.size(), [&](auto span) { gather<Depthwise>(part.begin, tile.size(), span); });
      move(Deformation::write);
    });
  }

  // For one tap, the output's gradient if depthwise, and otherwise the samples'.
  template <bool Depthwise>
  Block tap_columns(Index t, Index channel) const {
    float* const first = columns_ + channel - channels_.begin;
    return Depthwise ? Block{first, kSlabChannels} : Block{first + t * width_, d_.taps * width_};
  }

  template <bool Depthwise, class Channels, class Value = typename Channels::Value>
  void scatter(Index channel, Index count, Channels span) {
    const Corners corners(input_grad_, samples_, channel);
    for (Index t = 0; t < d_.taps; ++t) {
      const Block columns = tap_columns<Depthwise>(t, channel);
      Value filter[span.count];
      SB_UNROLLED_FOR (int v = 0; v < span.count; ++v)
        filter[v] = Depthwise ? span.get(weights_ + t * kSlabChannels + channel - channels_.begin, v) : 1.0f - Value{};
      for (Index p = 0, sample = t * step_; p < count; ++p, ++sample) {
        Value grad[span.count];
        float* to[4];
        SB_UNROLLED_FOR (int v = 0; v < span.count; ++v) grad[v] = span.get(columns.row(p), v) * filter[v];
        SB_UNROLLED_FOR (int corner = 0; corner < 4; ++corner) to[corner] = corners.address(sample, corner);
        // All loads first: one that overlaps a masked store just before it must wait for the cache.
        Value sums[4][span.count];
        SB_UNROLLED_FOR (int corner = 0; corner < 4; ++corner) {
          SB_UNROLLED_FOR (int v = 0; v < span.count; ++v)
            sums[corner][v] = span.get(to[corner], v) + corners.weight(sample, corner) * grad[v];
        }
        SB_UNROLLED_FOR (int corner = 0; corner < 4; ++corner) {
          SB_UNROLLED_FOR (int v = 0; v < span.count; ++v) span.put(to[corner], v, sums[corner][v]);
        }
      }
    }
  }

  template <bool Depthwise, class Channels, class Value = typename Channels::Value>
  void gather(Index channel, Index count, Channels span) {
    const Corners corners(input_, samples_, channel);
    const Index step = step_;
    for (Index t = 0; t < d_.taps; ++t) {
      const Block columns = tap_columns<Depthwise>(t, channel);
      const Index filter_at = t * kSlabChannels + channel - channels_.begin;
      Value filter[span.count], filter_grad[span.count] = {};
      SB_UNROLLED_FOR (int v = 0; v < span.count; ++v)
        filter[v] = Depthwise ? span.get(weights_ + filter_at, v) : 1.0f - Value{};
      for (Index first = 0; first < count; first += kLanes) {
        Value dots[4][kLanes];  // for each corner and pixel, the corner times the sample's gradient
        const Index pixels = std::min(kLanes, count - first);
        for (Index i = 0; i < pixels; ++i) {
          const Index sample = t * step + first + i;
          float* const column = columns.row(first + i);
          Value grad[span.count], value[span.count] = {};
          SB_UNROLLED_FOR (int v = 0; v < span.count; ++v) grad[v] = span.get(column, v) * filter[v];
          SB_UNROLLED_FOR (int corner = 0; corner < 4; ++corner) {
            const float* const from = corners.address(sample, corner);
            const float weight = corners.weight(sample, corner);
            Value dot{};
            SB_UNROLLED_FOR (int v = 0; v < span.count; ++v) {
              const Value pixel = span.get(from, v);
              dot += pixel * grad[v], value[v] += weight * pixel;
            }
            dots[corner][i] = dot;
          }
          SB_UNROLLED_FOR (int v = 0; v < span.count; ++v)
            if (Depthwise) filter_grad[v] += value[v] * span.get(column, v);
            else span.put(column, v, value[v]);
        }
        if (to_.positions()) add_position_grads(dots, t, first, pixels);
      }
      if (Depthwise) {
        float* const sums = filter_grads_ + filter_at;
        SB_UNROLLED_FOR (int v = 0; v < span.count; ++v) span.put(sums, v, span.get(sums, v) + filter_grad[v]);
      }
    }
  }

  template <class Value>
  void add_position_grads(Value (&dots)[4][kLanes], Index t, Index first, Index pixels) {
    Vec corner[4];
    for (int i = 0; i < 4; ++i) {
      std::fill(dots[i] + pixels, dots[i] + kLanes, Value{});
      if constexpr (std::is_same_v<Value, float>) {
        corner[i] = load(dots[i]);
      } else {
        Vec rows[kLanes];
        SB_UNROLLED_FOR (int lane = 0; lane < kLanes; ++lane) rows[lane] = dots[i][lane];
        corner[i] = sum_each(rows);
      }
    }
    const Index sample = t * step_ + first, shift = 2 * t * step_ + first;
    const Vec down = load(samples_.fractions + shift), right = load(samples_.fractions + shift + step_);
    const Vec factor = load(samples_.factors + sample), top_rise = corner[1] - corner[0],
              bottom_rise = corner[3] - corner[2];
    const Vec top = corner[0] + right * top_rise, fall = corner[2] + right * bottom_rise - top;
    const auto add = [&](Index at, Vec value)
                         SB_LAMBDA { store(position_grads_ + at, load(position_grads_ + at) + value); };
    add(shift, factor * fall);
    add(shift + step_, factor * (top_rise + down * (bottom_rise - top_rise)));
    add(2 * samples_.size + sample, top + down * fall);
  }

  const Deformation& d_;
  const FlatValues& grad_;
  const Targets to_;
  const Index width_, step_, outputs_;
  Samples samples_;
  Slab input_, input_grad_;
  Scratch<> position_grads_, weights_, filter_grads_, columns_;
  std::vector<Right> packed_;  // for each weight group in the slab, tap×output by channel
  Range channels_{};
};

// Everything in one pass. The threads' shares of an offset group's gradients are added up afterwards.
void backward_by_slab(const Deformation& d, const FlatValues& grad, const Targets& all, Index threads) {
  const Index width = d.slab_channels(1), slabs = ceil_div(d.input.c, width);
  const PartialSums offset_sums(all.offset.data, all.offset.dense_count(), threads);
  const PartialSums mask_sums(all.mask.data, all.mask.dense_count(), threads);
  const PartialSums weight_sums(all.weight, d.weight.n * d.weight.c * d.taps, 1);
  parallel_parts(threads, [&](Index thread) {
    Targets mine = all;
    mine.offset.data = offset_sums.of(thread), mine.mask.data = mask_sums.of(thread);
    Worker worker(d, grad, mine, width);
    const Range run = share(slabs, threads, thread);
    for_blocks({run.begin * width, std::min(d.input.c, run.end * width)}, width, [&](Range channels) {
      worker.take_channels(channels);
      for (Index image = 0; image < d.input.n; ++image) worker.run(image, {0, d.pixels});
    });
  });
  offset_sums.add_up(), mask_sums.add_up();
}

// Any may be None. The weight's is channels-last. All but the input's are sums in fp32.
struct Gradients {
  SB_FIELDS(Tensor input, offset, weight, mask);
};

// The output's gradient must be channels-last unless the weights are depthwise.
void SB_KERNEL(deform_backward, const Tensor& input, const Tensor& offset, const Tensor& weight, const Tensor& mask,
               const Tensor& grad_output, const Gradients& grads, const Window& window) {
  const Deformation d(input, offset, weight, mask, window);
  const FlatValues grad = StridedValues(grad_output.required(), d.output);
  if (!d.is_depthwise()) float_map(grad_output, d.output);
  const Targets all{StridedValues(grads.input, d.input), grads.offset.strided(d.offset), grads.mask.strided(d.mask),
                    grads.weight.dense(weight.count())};
  const Index threads = threads_for(2 * d.work()), images = d.input.n;
  if (d.divides_by_slab(threads)) return backward_by_slab(d, grad, all, threads);
  const bool together = !d.is_depthwise() && all.gathers() && (images % threads == 0 || images > 4 * threads);

  if (all.gathers()) {
    const PartialSums weight_sums(all.weight, weight.count(), threads);
    const Index width = d.slab_channels(1), unit = together ? d.pixels : 1;
    parallel_parts(threads, [&](Index thread) {
      Targets mine = all;
      mine.weight = weight_sums.of(thread);
      if (!together) mine.input.data.address = nullptr;
      Worker worker(d, grad, mine, width);
      const Range run = share(images * d.pixels / unit, threads, thread);
      for_blocks({0, d.input.c}, width, [&](Range channels) {
        worker.take_channels(channels);
        for_images(d, {run.begin * unit, run.end * unit},
                   [&](Index image, Range pixels) { worker.run(image, pixels); });
      });
    });
    weight_sums.add_up();
  }
  if (all.input && !together) {
    const Index width = d.slab_channels(threads);
    parallel_ranges(ceil_div(d.input.c, width) * images, 2 * d.work(), [&](Range tasks) {
      Worker worker(d, grad, {all.input, Strided<float>{}, Strided<float>{}, nullptr}, width);
      for_groups(tasks, images, [&](Index slab, Range run) {
        worker.take_channels({slab * width, std::min(d.input.c, (slab + 1) * width)});
        for (Index task = run.begin; task < run.end; ++task) worker.run(task % images, {0, d.pixels});
      });
    });
  }
}

}  // namespace
}  // namespace sb
