#include <algorithm>

#include "core/append_slots.hpp"
#include "core/fail.hpp"
#include "core/validate.hpp"
#include "core/value_range.hpp"
#include "dispatch/cache_operands.hpp"

namespace foveal {
namespace {

using enum DType;
constexpr int64_t kAny = Argument::kAny;

bool is_same_array(const Tensor& a, const Tensor& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.device != b.device || a.rank != b.rank) {
    return false;
  }
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] != b.shape[axis]) return false;
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

class AppendReader : CacheOperands {
 public:
  explicit AppendReader(const Append& call) : CacheOperands(call.k_cache.data), call_(call) {
    p_.device = call.k_cache.data.device;
  }

  AppendProblem read() {
    const Argument cache = note_cache("k_cache", call_.k_cache.data);
    p_.heads = cache.size(2);
    if (call_.slots.has_value() == call_.kv_lengths.has_value()) {
      bad_value("{} of kv_lengths and slots are given, expected one",
                call_.slots ? "both" : "none");
    }
    if (call_.kv_lengths) read_sequences(cache, *call_.kv_lengths);
    const Argument k = note("k", call_.k);
    if (call_.slots ? call_.k.rank != 4 : call_.q_offsets.has_value()) {
      k.expect_shape({kAny, p_.heads, cache.size(3)},
                     call_.slots ? "[total, hkv, d]" : "[total, hkv, d] with q_offsets");
    } else {
      k.expect_shape({call_.slots ? kAny : p_.batch, kAny, p_.heads, cache.size(3)},
                     "[b, s, hkv, d]");
    }
    p_.k = transfer(k, cache, "k_cache's scales", call_.k_cache);
    read_values();
    if (call_.slots) read_slots(*call_.slots);
    if (call_.rotary) read_rotary(*call_.rotary);
    read_positions();
    read_queries();
    expect_outputs_apart();
    limit(p_.k, "k_cache", call_.k_cache, /*is_turned=*/p_.rotation.pairs > 0);
    if (call_.v_cache) limit(p_.v, "v_cache", *call_.v_cache, /*is_turned=*/false);
    return p_;
  }

 private:
  void read_sequences(const Argument& cache, const Tensor& kv_lengths) {
    const Argument lengths = note("kv_lengths", kv_lengths);
    lengths.expect_dtype({i32}).expect_shape({call_.page_table ? kAny : cache.size(0)}, "[b]");
    p_.kv_lengths = lengths.view<1>();
    p_.batch = lengths.size(0);
    p_.capacity = cache.size(1);
    if (call_.page_table) {
      const Argument table = note("page_table", *call_.page_table);
      p_.page_table = table.expect_dtype({i32}).expect_shape({p_.batch, kAny}, "[b, n]").view<2>();
      p_.capacity =
          static_cast<int>(std::min<int64_t>(int64_t{table.size(1)} * cache.size(1), kMaxCount));
    }
    if (call_.q_offsets) {
      const Argument offsets = note("q_offsets", *call_.q_offsets);
      p_.q_offsets = offsets.expect_dtype({i32}).expect_shape({p_.batch + 1}, "[b + 1]").view<1>();
    }
    if (call_.new_lengths) {
      const Argument after = note("new_lengths", *call_.new_lengths, Use::written);
      p_.new_lengths = after.expect_dtype({i32}).expect_shape({p_.batch}, "[b]").view<1>();
    }
  }

  /// An integer for each token of `rows`.
  View<2> read_per_token(std::string_view name, const Tensor& given, const Tensor& rows,
                         std::string_view axes) {
    const Argument integers = note(name, given);
    integers.expect_dtype({i32, i64}).expect_shape(rows.sizes().first(rows.rank - 2), axes);
    if (given.elements() > kMaxCount) {
      bad_value("{} has {} entries, expected at most {}", name, given.elements(), kMaxCount);
    }
    return integers.view<2>();
  }

  void read_slots(const Tensor& slots) {
    if (call_.page_table || call_.q_offsets || call_.new_lengths) {
      bad_value("slots is given with {}, which belongs to kv_lengths: expected slots alone",
                call_.page_table  ? "page_table"
                : call_.q_offsets ? "q_offsets"
                                  : "new_lengths");
    }
    p_.slots = read_per_token("slots", slots, call_.k, "k's tokens");
    p_.capacity = static_cast<int>(std::min<int64_t>(slot_count(p_.k.to), INT32_MAX));
  }

  Transfer transfer(const Argument& from, const Argument& cache, std::string_view scales_name,
                    const Cache& given) {
    const std::optional<Tensor>& scales = given.scales;
    from.expect_dtype({f32, f16, bf16});
    Transfer rows{from.rows(), cache.cache_rows(scales_name, scales, given.global_scale),
                  cache.head_size()};
    if (!scales) return rows;
    if (given.global_scale) note("the global scale", *given.global_scale);
    if (has_scale_bytes(rows.to.dtype)) {
      note(scales_name, *scales, Use::written);
      return rows;
    }
    rows.fits_scales = scales->rank == 4 && std::ranges::equal(scales->sizes().first(3),
                                                               cache.tensor().sizes().first(3));
    note(scales_name, *scales, rows.fits_scales ? Use::written : Use::read);
    return rows;
  }

  /// A number that keeps its dtype can only be lost by overflowing as it is turned.
  void limit(Transfer& rows, std::string_view name, const Cache& cache, bool is_turned) const {
    const bool is_same_dtype = rows.from.dtype == rows.to.dtype;
    if (cache.may_saturate || (is_same_dtype && !is_turned)) return;
    limit_range(rows, p_.device, name, /*may_underflow=*/is_same_dtype);
  }

  void read_values() {
    if (call_.v.has_value() != call_.v_cache.has_value()) {
      bad_value("only one of v and v_cache is given, expected both or neither");
    }
    if (!call_.v || !call_.v_cache) return;
    const Argument cache = note_cache("v_cache", call_.v_cache->data);
    const Argument v = note("v", *call_.v);
    std::array shape = call_.k.shape;
    shape[call_.k.rank - 1] = cache.size(3);
    v.expect_shape(std::span(shape.data(), call_.k.rank), "k's shape with v_cache's head size");
    p_.v = transfer(v, cache, "v_cache's scales", *call_.v_cache);
  }

  void read_rotary(const Rotary& rotary) {
    const Argument cos = note("rotary's cos", rotary.cos);
    const Argument sin = note("rotary's sin", rotary.sin);
    cos.expect_dtype({f32, f16, bf16}).expect_shape({kAny, kAny}, "[positions, r / 2]");
    sin.expect_dtype({f32, f16, bf16}).expect_shape(rotary.cos.sizes(), "the shape of cos");
    if (cos.size(0) == 0 || cos.size(1) > p_.k.channels / 2) {
      bad_value("rotary's cos has shape [{}, {}], expected a position or more and at most {} pairs",
                cos.size(0), cos.size(1), p_.k.channels / 2);
    }
    p_.rotation = {cos.view<2>(), sin.view<2>(), cos.size(0), cos.size(1), rotary.interleaved};
  }

  void read_positions() {
    if (!call_.rotary && (call_.positions || call_.q)) {
      bad_value("{} is given without rotary, expected a table to rotate by",
                call_.q ? "q" : "positions");
    }
    if (call_.rotary && call_.slots && !call_.positions) {
      bad_value("rotary is given with slots, which tell no positions: expected positions too");
    }
    if (!call_.positions) return;
    p_.positions = read_per_token("positions", *call_.positions, call_.k, "k's tokens");
  }

  void read_queries() {
    if (call_.q.has_value() != call_.q_out.has_value()) {
      bad_value("only one of q and q_out is given, expected both or neither");
    }
    if (!call_.q || !call_.q_out) {
      if (call_.q_positions)
        bad_value("q_positions is given without q, expected queries to rotate");
      return;
    }
    const Argument out = note("q_out", *call_.q_out, Use::written);
    const Argument q = is_same_array(*call_.q_out, *call_.q) ? out : note("q", *call_.q);
    const int rank = call_.k.rank;
    const bool has_own_tokens =
        rank == 4 && !call_.slots && (call_.q_positions || !call_.positions);
    std::array shape = call_.k.shape;
    shape[rank - 2] = kAny;
    if (has_own_tokens) shape[1] = kAny;
    q.expect_dtype({f32, f16, bf16})
        .expect_shape(std::span(shape.data(), rank),
                      has_own_tokens ? "[b, sq, h, d]" : "k's shape with any number of heads");
    out.expect_dtype({f32, f16, bf16}).expect_shape(call_.q->sizes(), "the shape of q");
    p_.q = {q.rows(), out.rows(), q.head_size()};
    p_.q_heads = q.size(-2);
    p_.q_positions = call_.q_positions
                         ? read_per_token("q_positions", *call_.q_positions, *call_.q, "q's tokens")
                         : p_.positions;
  }

  const Append& call_;
  AppendProblem p_;
};

}  // namespace

void Backend::append(const AppendProblem& /*problem*/, const Context& /*context*/) const {
  fail(ErrorKind::unsupported, "the {} back end cannot append to a cache", name(kind()));
}

void append(const Append& call, const Context& context) {
  const AppendProblem p = AppendReader(call).read();
  const bool on_host = p.device.kind == DeviceKind::cpu;
  if (on_host) {
    check_index_values(p);
    expect_free_slots(p);
    expect_in_range(p);
  }
  const Backend& backend = backend_for(p.device.kind);
  raise_reported_fault(backend, p.device);
  const bool has_keys = (p.batch > 0 || p.slots) && call.k.elements() > 0;
  // On the host every token for an empty cache has been found to be padding.
  if (has_keys && !on_host && call.k_cache.data.elements() == 0) {
    bad_value("k_cache is empty, expected room for new keys");
  }
  const bool has_queries = call.q && call.q->elements() > 0;
  if (has_keys || has_queries || (p.new_lengths && p.batch > 0)) backend.append(p, context);
}

}  // namespace foveal
