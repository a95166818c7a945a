#include <algorithm>
#include <vector>

#include "core/append_slots.hpp"
#include "core/argument.hpp"
#include "core/fail.hpp"
#include "core/validate.hpp"
#include "core/value_range.hpp"
#include "foveal/cache.hpp"

namespace foveal {
namespace {

using enum DType;
constexpr int64_t kAny = Argument::kAny;

class AppendReader {
 public:
  explicit AppendReader(const Append& call) : call_(call) { p_.device = call.k_cache.data.device; }

  AppendProblem read() {
    const Argument cache = note("k_cache", call_.k_cache.data, Use::written);
    cache.expect_shape({kAny, kAny, kAny, kAny}, "[b, capacity, hkv, d] or [pages, page, hkv, d]");
    p_.heads = cache.size(2);
    read_layout(cache);
    const Argument k = note("k", call_.k, Use::read);
    if (p_.q_offsets) {
      k.expect_shape({kAny, p_.heads, cache.size(3)}, "[total, hkv, d] with q_offsets");
    } else {
      k.expect_shape({p_.batch, kAny, p_.heads, cache.size(3)}, "[b, s, hkv, d]");
    }
    p_.k = transfer(k, cache, "k_cache's scales", call_.k_cache);
    read_values();
    if (call_.rotary) read_rotary(*call_.rotary);
    expect_outputs_apart();
    return p_;
  }

 private:
  enum class Use { read, written };
  struct Operand {
    std::string_view name;
    Argument argument;
    Use use;
  };

  Argument note(std::string_view name, const Tensor& tensor, Use use) {
    operands_.push_back({name, Argument(name, tensor, p_.device, "k_cache"), use});
    return operands_.back().argument;
  }

  void read_layout(const Argument& cache) {
    const Argument lengths = note("kv_lengths", call_.kv_lengths, Use::read);
    lengths.expect_dtype({i32}).expect_shape({call_.page_table ? kAny : cache.size(0)}, "[b]");
    p_.kv_lengths = lengths.view<1>();
    p_.batch = lengths.size(0);
    p_.capacity = cache.size(1);
    if (call_.page_table) {
      const Argument table = note("page_table", *call_.page_table, Use::read);
      p_.page_table = table.expect_dtype({i32}).expect_shape({p_.batch, kAny}, "[b, n]").view<2>();
      p_.capacity =
          static_cast<int>(std::min<int64_t>(int64_t{table.size(1)} * cache.size(1), kMaxCount));
    }
    if (call_.q_offsets) {
      const Argument offsets = note("q_offsets", *call_.q_offsets, Use::read);
      p_.q_offsets = offsets.expect_dtype({i32}).expect_shape({p_.batch + 1}, "[b + 1]").view<1>();
    }
  }

  Transfer transfer(const Argument& from, const Argument& cache, std::string_view scales_name,
                    const Cache& given) {
    const std::optional<Tensor>& scales = given.scales;
    from.expect_dtype({f32, f16, bf16});
    cache.expect_dtype({f32, f16, bf16, fp8, q8_0, q4_0, nvfp4, fp8_bf16});
    Transfer rows{from.rows(), cache.cache_rows(scales_name, scales, given.global_scale),
                  cache.head_size()};
    if (!scales) return rows;
    if (given.global_scale) note("the global scale", *given.global_scale, Use::read);
    if (has_scale_bytes(rows.to.dtype)) {
      note(scales_name, *scales, Use::written);
      return rows;
    }
    rows.fits_scales = scales->rank == 4 && std::ranges::equal(scales->sizes().first(3),
                                                               cache.tensor().sizes().first(3));
    note(scales_name, *scales, rows.fits_scales ? Use::written : Use::read);
    return rows;
  }

  void read_values() {
    if (call_.v.has_value() != call_.v_cache.has_value()) {
      bad_value("only one of v and v_cache is given, expected both or neither");
    }
    if (!call_.v || !call_.v_cache) return;
    const Argument cache = note("v_cache", call_.v_cache->data, Use::written);
    std::array shape = call_.k_cache.data.shape;
    shape[3] = kAny;
    cache.expect_shape(shape, "k_cache's shape up to the last axis");
    const Argument v = note("v", *call_.v, Use::read);
    shape = call_.k.shape;
    shape[call_.k.rank - 1] = cache.size(3);
    v.expect_shape(std::span(shape.data(), call_.k.rank), "k's shape with v_cache's head size");
    p_.v = transfer(v, cache, "v_cache's scales", *call_.v_cache);
  }

  void read_rotary(const Rotary& rotary) {
    const Argument cos = note("rotary's cos", rotary.cos, Use::read);
    const Argument sin = note("rotary's sin", rotary.sin, Use::read);
    cos.expect_dtype({f32, f16, bf16}).expect_shape({kAny, kAny}, "[positions, r / 2]");
    sin.expect_dtype({f32, f16, bf16}).expect_shape(rotary.cos.sizes(), "the shape of cos");
    if (cos.size(0) == 0 || cos.size(1) > p_.k.channels / 2) {
      bad_value("rotary's cos has shape [{}, {}], expected a position or more and at most {} pairs",
                cos.size(0), cos.size(1), p_.k.channels / 2);
    }
    p_.rotation = {cos.view<2>(), sin.view<2>(), cos.size(0), cos.size(1), rotary.interleaved};
  }

  void expect_outputs_apart() const {
    for (const Operand& output : operands_) {
      if (output.use != Use::written) continue;
      output.argument.expect_distinct_elements();
      for (const Operand& other : operands_) {
        if (&other != &output)
          output.argument.expect_apart_from(other.name, other.argument.tensor());
      }
    }
  }

  const Append& call_;
  AppendProblem p_;
  std::vector<Operand> operands_;
};

}  // namespace

void Backend::append(const AppendProblem& /*problem*/, const Context& /*context*/) const {
  fail(ErrorKind::unsupported, "the {} back end cannot append to a cache", name(kind()));
}

void append(const Append& call, const Context& context) {
  const AppendProblem p = AppendReader(call).read();
  if (p.device.kind == DeviceKind::cpu) {
    check_index_values(p);
    expect_free_slots(p);
  }
  if (!call.k_cache.may_saturate) expect_keys_in_range(p);
  if (call.v_cache && !call.v_cache->may_saturate) expect_values_in_range(p);
  const Backend& backend = backend_for(p.device.kind);
  raise_reported_fault(backend, p.device);
  if (p.batch == 0 || call.k.elements() == 0) return;
  if (call.k_cache.data.elements() > 0) return backend.append(p, context);
  // On the host every token has been found to be padding.
  if (p.device.kind != DeviceKind::cpu) bad_value("k_cache is empty, expected room for new keys");
}

}  // namespace foveal
