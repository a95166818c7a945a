#include "shader/backend.hpp"

#include "core/buffer.hpp"
#include "core/fail.hpp"
#include "core/overlap_search.hpp"
#include "core/sum_problem.hpp"
#include "core/value_range.hpp"
#include "shader/launch.hpp"

namespace foveal::shader {
namespace {

int64_t row_count(const Rows& rows, int heads) {
  return int64_t{rows.outer_count} * rows.token_count * heads;
}

kernels::Transfer transfer(Launcher& launcher, const Transfer& rows) {
  return {launcher.rows(rows.from),
          launcher.rows(rows.to, Access::write),
          rows.channels,
          rows.fits_scales,
          rows.checks_range,
          rows.range.least,
          rows.range.most};
}

}  // namespace

Refusal Backend::unavailable(Device device) const {
  if (device.index >= 0 && device.index < std::ssize(gpus())) return gpus()[device.index].refusal;
  return fmt::format("there is no {}{}", name(device), gpus().empty() ? ": " + absence() : "");
}

const Gpu& Backend::gpu(Device device) const {
  if (const Refusal reason = unavailable(device)) fail(ErrorKind::device, "{}", *reason);
  return gpus()[device.index];
}

std::vector<std::string> Backend::device_names() const {
  std::vector<std::string> names;
  for (const Gpu& found : gpus()) names.push_back(found.name);
  return names;
}

void Backend::merge(const MergeProblem& p, const Context& context) const {
  const Grid grid = grid_for_rows(row_count(p.merged.out, p.heads), p.dv);
  const auto count = static_cast<int>(p.parts.size());
  Buffer carry;
  if (count > kernels::kMostMergeParts) {
    carry = foveal::allocate(*this, partials_bytes(grid.groups, 1, p.dv), p.device, context);
  }
  for (int first = 0; first < count; first += kernels::kMostMergeParts) {
    Launcher launcher(*this, p.device, context);
    kernels::Merge m{};
    m.heads = p.heads;
    m.dv = p.dv;
    m.count = std::min(count - first, kernels::kMostMergeParts);
    m.reads_carry = first > 0;
    m.writes_carry = first + m.count < count;
    if (carry) m.carry = launcher.partials(carry.get(), grid.groups, 1, p.dv);
    m.out = launcher.rows(p.merged.out, Access::write);
    m.lse = launcher.array(p.merged.lse, Access::write);
    for (int n = 0; n < m.count; ++n) {
      m.outs[n] = launcher.rows(p.parts[first + n].out).values;
      m.lses[n] = launcher.array(p.parts[first + n].lse);
    }
    launcher.launch("merge_rows", m, grid);
  }
}

void Backend::convert(const ConvertProblem& p, const Context& context) const {
  const Grid grid = grid_for_rows(row_count(p.rows.from, p.heads), p.rows.channels);
  Launcher launcher(*this, p.device, context);
  kernels::Convert c{
      0,
      p.heads,
      transfer(launcher, p.rows),
      {launcher.array(p.rotation.cos), launcher.array(p.rotation.sin), p.rotation.pairs, 0, 1},
      launcher.rows(p.measured, Access::write),
      {},
      needs_check(p.rows) ? launcher.fault_word() : nullptr};
  if (p.fits_shared_scales) {
    std::ranges::copy(p.scale_counts, c.scale_counts);
    constexpr int kThreads = 64;
    const Grid for_scales = grid_for_rows(ceil_div<int64_t>(p.scale_count(), kThreads), kThreads);
    launcher.launch("clear_scales", c, for_scales);
    launcher.launch("measure_scales", c, grid);
    launcher.launch("fit_scales", c, for_scales);
  }
  launcher.launch("convert_rows", c, grid);
}

void Backend::append(const AppendProblem& p, const Context& context) const {
  Launcher launcher(*this, p.device, context);
  const Rotation& r = p.rotation;
  const int64_t cache_rows = 2 * row_count(p.k.from, p.heads);
  const Grid grid = grid_for_rows(std::max<int64_t>(cache_rows + row_count(p.q.from, p.q_heads), 1),
                                  std::max(p.k.channels, p.v.channels));
  const OverlapGrid search = overlap_grid(p);
  const kernels::Append a{
      0,
      p.batch,
      p.heads,
      p.q_heads,
      p.capacity,
      p.listed_tokens(),
      static_cast<int>(cache_rows),
      grid.groups,
      search.chunk_size,
      search.slices,
      {transfer(launcher, p.k), transfer(launcher, p.v), transfer(launcher, p.q)},
      launcher.array(p.kv_lengths),
      launcher.array(p.q_offsets),
      launcher.array(p.page_table),
      launcher.array(p.slots),
      launcher.array(p.positions),
      launcher.array(p.q_positions),
      launcher.array(p.new_lengths, Access::write),
      {launcher.array(r.cos), launcher.array(r.sin), r.pairs, r.positions, r.interleaved},
      launcher.fault_word()};
  launcher.launch("append_rows", a,
                  {grid.groups + search.blocks, grid.threads,
                   std::max(grid.shared_bytes, round_up(search.table_bytes(), 16))});
}

void Backend::sum(const SumProblem& p, const Context& context) const {
  Launcher launcher(*this, p.device, context);
  const kernels::Sum s{0,
                       {p.shape[0], p.shape[1], p.shape[2], p.shape[3]},
                       p.padding_term,
                       launcher.array(p.out, Access::write),
                       launcher.array(p.a),
                       launcher.array(p.b),
                       launcher.array(p.keeps),
                       launcher.array(p.lengths)};
  // This kernel uses no threadgroup memory, so its rows may be of any length.
  launcher.launch("sum_rows", s, grid_for_rows(p.rows(), std::min(p.shape[3], kMaxHeadSize)));
}

}  // namespace foveal::shader
