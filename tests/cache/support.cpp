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
