// The arrays of a case: their shapes, and the values that say where the sequences are.
#include "verify/sample.hpp"

#include <numeric>

#include "core/validate.hpp"

namespace foveal::verify {
namespace {

using enum DType;

class Builder {
 public:
  explicit Builder(Sample& sample)
      : c_(sample.spec), memory_(sample.memory), call_(sample.call), random_(c_.seed) {}

  void build() {
    add_queries();
    add_keys_and_values();
    add_visibility();
    add_scores();
    fill_values(c_, call_, random_);
    add_qkv_bias();
  }

 private:
  static Shape joined(Shape front, const Shape& back) {
    front.insert(front.end(), back.begin(), back.end());
    return front;
  }

  Tensor option(DType dtype, const Shape& shape) {
    return memory_.input(dtype, shape, c_.option_layout, c_.offset);
  }
  Tensor integers(const std::vector<int>& values) {
    return memory_.integers(values, c_.option_layout);
  }
  std::vector<int> offsets(int (Case::*length_of)(int) const) {
    std::vector<int> sums{0};
    for (int i = 0; i < c_.batch; ++i) sums.push_back(sums.back() + (c_.*length_of)(i));
    return sums;
  }

  void add_queries() {
    tokens_ = {c_.batch, c_.queries};
    if (c_.packed_q) {
      const std::vector<int> starts = offsets(&Case::queries_of);
      call_.q_offsets = integers(starts);
      tokens_ = {starts.back() + c_.padding};
    }
    if (c_.max_q) call_.max_q = c_.queries;
    if (c_.low_max_q) call_.max_q = *c_.low_max_q;
    call_.q = memory_.input(c_.dtype, joined(tokens_, {c_.heads, c_.d}), c_.q_layout, c_.offset);
    call_.q_scales = scales_for(call_.q, tokens_);
    call_.out = memory_.output(float_dtype(c_.dtype), joined(tokens_, {c_.heads, c_.dv}),
                               c_.out_layout, c_.offset);
    if (c_.lse) {
      call_.lse = memory_.output(f32, joined(tokens_, {c_.heads}), c_.option_layout, c_.offset);
    }
  }

  /// Deals shuffled pages to the sequences. The first and last of the pool stay unlisted, since
  /// that is where a clamped entry leads. Returns the size of the pool.
  int add_page_table() {
    const int entries = ceil_div(c_.keys, c_.page);
    key_capacity_ = entries * c_.page;
    std::vector<int> pages;
    for (int i = 0; i < c_.batch; ++i)
      pages.resize(pages.size() + ceil_div(c_.keys_of(i), c_.page));
    std::iota(pages.begin(), pages.end(), 1);
    for (int i = 1; i < std::ssize(pages); ++i) std::swap(pages[i], pages[random_.between(0, i)]);

    auto next = pages.begin();
    call_.page_table = option(i32, {c_.batch, entries});
    fill(*call_.page_table, [&](const Index& at) {
      const bool used = at[1] * c_.page < c_.keys_of(static_cast<int>(at[0]));
      return used ? *next++ : garbage_integer(random_);
    });
    return static_cast<int>(pages.size()) + 2;
  }

  /// Returns the axes of k before its heads.
  Shape add_cache_layout() {
    if (c_.cache == Cache::packed) {
      const std::vector<int> starts = offsets(&Case::keys_of);
      call_.kv_offsets = integers(starts);
      return {starts.back()};
    }
    if (c_.cache != Cache::dense) {
      call_.kv_lengths = option(i32, {c_.batch});
      fill(*call_.kv_lengths, [&](const Index& at) { return c_.keys_of(static_cast<int>(at[0])); });
    }
    return c_.cache == Cache::paged ? Shape{add_page_table(), c_.page} : Shape{c_.batch, c_.keys};
  }

  std::optional<Tensor> scales_for(const Tensor& cache, const Shape& slots) {
    if (cache.dtype != fp8 || c_.scales == Scales::none) return std::nullopt;
    if (c_.scales == Scales::tensor) return option(f32, {});
    const int64_t heads = cache.shape[cache.rank - 2];
    if (c_.scales == Scales::head) return option(f32, {heads, 1});
    const int64_t blocks = c_.scales == Scales::token ? 1 : std::gcd(cache.sizes().back(), 4);
    return option(f32, joined(slots, {heads, blocks}));
  }

  foveal::Cache with_scales(const Tensor& data, const Shape& slots) {
    if (!has_scale_bytes(data.dtype)) return {data, scales_for(data, slots)};
    const Tensor layout = scales_layout(data);
    foveal::Cache cache{data, option(layout.dtype, {layout.sizes().begin(), layout.sizes().end()})};
    if (data.dtype == nvfp4 && c_.scales != Scales::none) {
      cache.global_scale = option(f32, {});
      fill(*cache.global_scale, random_.uniform(20, 300));
    }
    return cache;
  }

  /// The first channels of fp8_ds_mla, as fp8 whose scales lie in the same rows.
  static foveal::Cache latent_of(const Tensor& k) {
    const int last = k.rank - 1;
    Tensor codes = slice(k, last, 0, kLatentChannels);
    codes.dtype = fp8;
    Tensor scales = slice(codes, last, 0, kLatentChannels / kLatentScaleChannels);
    scales.data = static_cast<std::byte*>(k.data) + ds_mla_offset(0);
    scales.dtype = f32;
    for (int axis = 0; axis < last; ++axis) scales.strides[axis] /= stride_bytes(f32);
    return {codes, scales};
  }

  /// Without its indices.
  Segment make_segment(const Shape& slots) {
    Tensor k;
    Tensor v;
    const auto cache = [&](DType dtype, int heads, int width) {
      return memory_.input(dtype, joined(slots, {heads, width}), c_.kv_layout, c_.offset);
    };
    const int head_axis = static_cast<int>(slots.size());
    const int channel_axis = head_axis + 1;
    if (c_.sharing == Sharing::interleaved) {
      const Tensor both = cache(c_.k_dtype, 2 * c_.kv_heads, std::max(c_.d, c_.dv));
      k = slice(slice(both, head_axis, 0, c_.kv_heads), channel_axis, 0, c_.d);
      v = slice(slice(both, head_axis, c_.kv_heads, c_.kv_heads), channel_axis, 0, c_.dv);
    } else {
      k = cache(c_.k_dtype, c_.kv_heads, c_.d);
      v = c_.sharing == Sharing::v_in_k ? slice(k, channel_axis, 0, c_.dv)
                                        : cache(c_.v_dtype, c_.kv_heads, c_.dv);
    }
    Segment segment{with_scales(k, slots), with_scales(v, slots)};
    if (c_.sharing == Sharing::v_in_k && has_scale_bytes(k.dtype)) segment.v = segment.k;
    if (c_.sharing == Sharing::v_in_k && k.dtype == fp8_ds_mla) segment.v = latent_of(k);
    return segment;
  }

  void add_keys_and_values() {
    const Segment own = make_segment(add_cache_layout());
    call_.k = own.k.data;
    call_.v = own.v.data;
    call_.k_scales = own.k.scales;
    call_.v_scales = own.v.scales;
    call_.k_global_scale = own.k.global_scale;
    call_.v_global_scale = own.v.global_scale;
    if (!c_.extra) return;
    const int64_t keys = random_.between(1, 2 * *c_.extra + 1);
    const int64_t outer = c_.cache == Cache::paged ? 3 : c_.batch;
    call_.extra = make_segment(c_.cache == Cache::packed ? Shape{keys} : Shape{outer, keys});
    call_.extra->indices = option(i32, joined(tokens_, {*c_.extra}));
  }

  void add_visibility() {
    call_.causal = c_.causal;
    call_.window = c_.window;
    if (c_.q_start) call_.q_start = *c_.q_start;
    if (c_.q_starts) {
      std::vector<int> starts(c_.batch);
      for (int& start : starts) start = random_.between(-c_.queries, c_.keys + 8);
      call_.q_start = integers(starts);
    }
    if (c_.ranges != Ranges::none) call_.key_ranges = option(i32, joined(tokens_, {2}));
    if (c_.indices) call_.indices = option(i32, joined(tokens_, {*c_.indices}));
  }

  Tensor per_score(DType dtype, std::string_view axes) {
    const Index sizes{c_.batch, c_.heads, c_.queries, key_capacity_};
    Shape shape(sizes.end() - axes.size(), sizes.end());
    for (size_t axis = 0; axis < axes.size(); ++axis) {
      if (axes[axis] == '1') shape[axis] = 1;
    }
    return option(dtype, shape);
  }

  /// Numbers that name no partial block hide their block, so some are garbage.
  void add_block_mask(const MaskedBlocks& spec) {
    constexpr int kPartialBlocks = 3;
    const Tensor blocks =
        option(spec.has_partial ? i32 : boolean,
               {spec.differs_by_sequence ? c_.batch : 1, spec.heads,
                ceil_div(c_.queries, spec.queries), ceil_div(key_capacity_, spec.keys)});
    const float shown = random_.pick({0.1F, 0.4F, 0.4F, 0.9F});
    fill(blocks, [&](const Index& /*at*/) {
      if (!spec.has_partial) return random_.chance(shown) ? 1 : 0;
      if (!random_.chance(shown)) return random_.chance(0.8F) ? 0 : garbage_integer(random_);
      return random_.chance(0.6F) ? 1 : random_.between(2, kPartialBlocks + 2);
    });
    call_.block_mask = BlockMask{c_.queries, key_capacity_, spec.queries, spec.keys, blocks};
    if (!spec.has_partial) return;
    const Tensor bits = option(i32, {kPartialBlocks, spec.queries, ceil_div(spec.keys, kWordKeys)});
    fill(bits, [&](const Index& at) {
      return at[0] == 0 ? random_.pick({0, -1}) : static_cast<int>(random_.bits());
    });
    call_.block_mask->bits = bits;
  }

  void add_dropout() {
    call_.dropout = c_.dropout;
    call_.dropout_seed = static_cast<int64_t>(c_.seed * 0x9E3779B97F4A7C15U);
    if (c_.seed % 2 == 1) call_.dropout_seed = integers({-static_cast<int>(c_.seed % 1000), 7});
  }

  void add_scores() {
    const DType dtype = c_.narrow_options ? float_dtype(c_.dtype) : f32;
    call_.scale = c_.scale;
    call_.softcap = c_.softcap;
    call_.batch_invariant = c_.batch_invariant;
    if (!c_.mask.empty()) call_.mask = per_score(boolean, c_.mask);
    if (c_.block_mask) add_block_mask(*c_.block_mask);
    if (c_.tree_mask) call_.tree_mask = option(boolean, {c_.batch, c_.queries, c_.queries});
    if (!c_.bias.empty()) call_.bias = per_score(dtype, c_.bias);
    if (c_.alibi) {
      call_.alibi = option(dtype, {c_.heads});
      fill(*call_.alibi, [&](const Index& /*at*/) { return std::exp2(random_.uniform(-10, -4)); });
    }
    if (c_.dropout) add_dropout();
    if (c_.rotary) {
      const Shape shape = joined(tokens_, {*c_.rotary});
      call_.out_rotary = {option(dtype, shape), option(dtype, shape)};
    }
    if (c_.sinks) {
      call_.sinks = option(dtype, {c_.heads});
      fill(*call_.sinks, [&](const Index& /*at*/) { return random_.uniform(-2, 5); });
    }
  }

  void add_qkv_bias() {
    const auto part = [&](char letter, int heads, int width) -> std::optional<Tensor> {
      if (c_.qkv_bias.find(letter) == std::string_view::npos) return std::nullopt;
      const Tensor bias = option(c_.narrow_options ? float_dtype(c_.dtype) : f32, {heads, width});
      fill(bias, [&](const Index& /*at*/) { return random_.normal() / 2; });
      return bias;
    };
    call_.qkv_bias = {part('q', c_.heads, c_.d), part('k', c_.kv_heads, c_.d),
                      part('v', c_.kv_heads, c_.dv)};
  }

  const Case& c_;
  Memory& memory_;
  Call& call_;
  Random random_;
  /// The axes of q before its heads.
  Shape tokens_;
  int key_capacity_ = c_.keys;
};

}  // namespace

Sample::Sample(const Case& c) : spec(c) { Builder(*this).build(); }

int garbage_integer(Random& random) {
  using Limits = std::numeric_limits<int>;
  return random.pick({-1, Limits::min(), Limits::max(), random.between(-8, 40),
                      random.between(0, 2000), static_cast<int>(random.bits())});
}

}  // namespace foveal::verify
