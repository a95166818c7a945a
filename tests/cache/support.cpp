#include "cache/support.hpp"

#include "core/argument.hpp"

namespace foveal::verify {

Tensor Caches::random_input(DType dtype, const Shape& shape, Layout layout, double spread) {
  const Tensor t = memory_.input(dtype, shape, layout);
  fill(t, [&](const Index&) { return spread * random_.normal(); });
  return t;
}

foveal::Cache on_device(const Placement& placed, foveal::Cache cache) {
  cache.data = placed(cache.data);
  if (cache.scales) cache.scales = placed(*cache.scales);
  if (cache.global_scale) cache.global_scale = placed(*cache.global_scale);
  return cache;
}

void bring_back(const Placement& placed, const foveal::Cache& cache) {
  const auto bring = [&](const Tensor& host) {
    const Output output = placed.collect(host);
    std::ranges::copy(output.bytes, static_cast<std::byte*>(host.data) - output.start);
  };
  bring(cache.data);
  if (cache.scales) bring(*cache.scales);
}

void Caches::quantize_there(const Tensor& x, const foveal::Cache& out, Scaling scaling) {
  const Placement placed(memory_, device());
  quantize(placed(x), on_device(placed, out), scaling);
  bring_back(placed, out);
}

void append_there(const Placement& placed, const Append& host) {
  Append call = host;
  call.k_cache = on_device(placed, host.k_cache);
  if (host.v_cache) call.v_cache = on_device(placed, *host.v_cache);
  call.k = placed(host.k);
  for (auto* tensor :
       {&call.v, &call.kv_lengths, &call.page_table, &call.q_offsets, &call.slots, &call.positions,
        &call.q, &call.q_out, &call.q_positions, &call.new_lengths}) {
    if (*tensor) *tensor = placed(**tensor);
  }
  if (host.rotary)
    call.rotary = {placed(host.rotary->cos), placed(host.rotary->sin), host.rotary->interleaved};
  append(call);
  bring_back(placed, host.k_cache);
  if (host.v_cache) bring_back(placed, *host.v_cache);
  if (host.q_out) bring_back(placed, {*host.q_out});
  if (host.new_lengths) bring_back(placed, {*host.new_lengths});
}

std::string complaint_of(const std::function<void()>& work) {
  const std::string at_once = message_thrown_by(work);
  return at_once + reported_fault();
}

foveal::Cache empty_cache(Memory& memory, DType format, const Shape& shape, Layout layout) {
  foveal::Cache cache{memory.output(format, shape, layout)};
  if (format == DType::fp8) {
    cache.scales = memory.output(DType::f32, {shape[0], shape[1], shape[2], 2}, layout);
  } else if (has_scale_bytes(format)) {
    const Tensor scales = scales_layout(cache.data);
    cache.scales = memory.output(scales.dtype, {scales.sizes().begin(), scales.sizes().end()});
  }
  if (format == DType::nvfp4) {
    cache.global_scale = memory.input(DType::f32, {});
    fill(*cache.global_scale, 50);
  }
  return cache;
}

std::vector<std::byte> block_bytes(const Memory& memory, const Tensor& t) {
  const Block& block = memory.blocks()[memory.block_of(t)];
  return {block.data(), block.data() + block.bytes};
}

float number_at(const foveal::Cache& cache, const Index& index) {
  const Rows rows = Argument("cache", cache.data, {}).cache_rows("scales", cache.scales);
  return rows.number({static_cast<int>(index[0]), static_cast<int>(index[1])},
                     static_cast<int>(index[2]), static_cast<int>(index[3]));
}

std::vector<uint8_t> row_at(const Tensor& t, Index index) {
  index[t.rank - 1] = 0;
  const auto* first = reinterpret_cast<const uint8_t*>(address_of(t, index));
  return {first, first + row_bytes(t.dtype, t.shape[t.rank - 1])};
}

INSTANTIATE_TEST_SUITE_P(Conformance, Caches, testing::ValuesIn(every_backend()), target_name);

}  // namespace foveal::verify
