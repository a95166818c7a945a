// The rows are cut into boxes that fit the bindings, the workspace and a submission. A cache that
// no binding holds is seen through several windows, each of which gives every row more partial
// results.
#include "webgpu/attention.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "webgpu/faults.hpp"
#include "webgpu/gpu.hpp"
#include "webgpu/merge.hpp"

namespace foveal::webgpu {
namespace {

constexpr int64_t kMostWorkgroups = int64_t{1} << 26;
/// The blocks of keys that one workgroup of the score pass takes.
constexpr int kBlocksPerScoring = 4;
/// The vectors of scores that a thread of the softmax pass keeps in registers.
constexpr int kHeldVectors = 8;

constexpr Capacity kDiscrete{
    .threads = 65536, .flops = 30e12, .bytes_per_second = 1500e9, .flops_per_submission = 0x1p40};
constexpr Capacity kIntegrated{
    .threads = 8192, .flops = 1.5e12, .bytes_per_second = 80e9, .flops_per_submission = 0x1p36};
constexpr Capacity kSoftware{
    .threads = 512, .flops = 20e9, .bytes_per_second = 10e9, .flops_per_submission = 0x1p33};

/// Adds the constants that say how scores are made. `is_windowed` is for a cache in several parts.
Kernel with_scores(Kernel kernel, const Problem& p, bool is_windowed) {
  std::vector<Constant>& constants = kernel.constants;
  const bool is_tiled = kernel.name == "flash";
  // The tiled kernels add an aligned bias without the long code of general scores.
  const bool adds_bias = is_tiled && !is_windowed && has_bias_vectors(p);
  Problem rest = p;
  if (adds_bias) rest.bias = {};
  const bool is_plain = has_fast_formats(p) && !(p.page_table && is_windowed) &&
                        !rest.has_general_scores() && (is_tiled || !p.qkv_bias.q) &&
                        !p.feels_key_bias() && kernel.name != "scalar";
  constants.insert(constants.end(), {{"GENERAL", !is_plain},
                                     {"Q_BIAS", !is_plain || p.qkv_bias.q},
                                     {"BLOCK_MASK", bool{p.block_mask}}});
  if (is_plain && adds_bias) {
    constants.insert(constants.end(), {{"BIAS_VECTORS", 1},
                                       {"BIAS_FORMAT", static_cast<int>(p.bias.dtype)},
                                       {"BIAS_WORDS", stride_bytes(p.bias.dtype)}});
  }
  // With plain scores the heads of a single query all see just the keys that their tile loads.
  if (kernel.name == "decode") constants.push_back({"ROWS_DIFFER", !is_plain || p.max_queries > 1});
  return kernel;
}

Kernel with_formats(Kernel kernel, const Problem& p, bool unrolls) {
  std::vector<Constant>& constants = kernel.constants;
  if (!has_fast_formats(p)) return kernel;
  if (std::ranges::count(constants, "UNROLLS", &Constant::name) == 0) {
    constants.push_back({"UNROLLS", unrolls});
  }
  constants.insert(constants.end(), {{"Q_VECTORS", 1},
                                     {"OUT_VECTORS", 1},
                                     {is_blocked(p.k.dtype) ? "K_BLOCKS" : "K_VECTORS", 1},
                                     {is_blocked(p.v.dtype) ? "V_BLOCKS" : "V_VECTORS", 1}});
  // Each mixture of constant formats is one more kernel to compile.
  if (p.k.dtype != p.v.dtype) return kernel;
  const auto cache = static_cast<int>(p.k.dtype);
  constants.insert(constants.end(),
                   {{"K_FIXED", 1}, {"K_FORMAT", cache}, {"V_FIXED", 1}, {"V_FORMAT", cache}});
  // The other kernels read a query only once.
  if (kernel.name == "flash" && !is_blocked(p.k.dtype)) {
    constants.insert(constants.end(), {{"Q_FIXED", 1}, {"Q_FORMAT", static_cast<int>(p.q.dtype)}});
  }
  return kernel;
}

/// A pass of a kernel's work, without the constants of the arrays that it leaves alone. Fewer
/// kernels are compiled that way.
Kernel pass_of(Kernel kernel, std::string_view name,
               std::initializer_list<std::string_view> unused) {
  kernel.name = name;
  for (const std::string_view prefix : unused) {
    std::erase_if(kernel.constants, [&](const Constant& c) { return c.name.starts_with(prefix); });
  }
  return kernel;
}

/// Materialized scores and their row maxima, as wgsl/stored.wgsl lays them out.
struct Stored {
  Stored(std::byte* memory, const Pass& pass, Scores kind)
      : blocks(kind == Scores::fused ? 0 : ceil_div(pass.problem.max_keys, pass.grid.step_keys)),
        folds(kind == Scores::folded) {
    const int64_t max_bytes = pass.tiles() * pass.grid.tile_rows * blocks * 4;
    scores = Region::of_bytes(memory, max_bytes * pass.grid.step_keys);
    row_maxes = Region::of_bytes(memory + aligned(scores), max_bytes);
  }

  static int64_t aligned(const Region& r) { return round_up<int64_t>(r.end, kWorkspaceAlignment); }
  [[nodiscard]] int64_t bytes() const { return aligned(scores) + aligned(row_maxes); }

  [[nodiscard]] Launch in(Launch launch, Binding of_scores, Binding of_maxes) const {
    launch.set("stored", scores, of_scores);
    launch.set("row_maxes", row_maxes, of_maxes);
    launch.set("blocks", static_cast<uint32_t>(blocks));
    launch.set("folds", folds);
    return launch;
  }

  int blocks;
  bool folds;
  Region scores;
  Region row_maxes;
};

class Work {
 public:
  Work(const Problem& p, const Scheme& scheme)
      : p_(p), scheme_(scheme), facts_(facts_of(p.device)), whole_(whole_of(p)) {
    if (p.batch == 0 || p.max_queries == 0) return;
    Box one_row = whole_;
    one_row.sequences = one_row.queries = one_row.tokens = one_row.kv_heads = one_row.members =
        kOnly;
    windows_ = cut(one_row, {p.page_table ? &Box::pages : &Box::keys}, [&](const Box& window) {
      return static_cast<double>(Pass{p, window, scheme.grid}.launch({}).excess(facts_));
    });
    if (windows_.size() > 1 && p.batch_invariant) {
      fail(ErrorKind::unsupported,
           "batch_invariant needs a sequence's keys, or all pages, within one binding of {} bytes",
           facts_.binding_bytes);
    }
    const int partials = static_cast<int>(windows_.size()) * scheme.grid.splits;
    partials_ = partials > 1 || p.batch_invariant ? partials : 0;
    kernel_ = with_formats(with_scores(scheme.kernel, p, windows_.size() > 1), p, facts_.unrolls);
    const auto excess = [this](const Box& box) { return excess_of(box); };
    // A dense q has no axis of tokens beside its queries.
    std::vector<Axis> axes{&Box::sequences, &Box::kv_heads, &Box::queries, &Box::members};
    if (p.q_offsets) axes.insert(axes.begin(), &Box::tokens);
    boxes_ = cut(whole_, axes, excess);
  }

  [[nodiscard]] int64_t workspace_bytes() const {
    int64_t most = 0;
    for (const Box& box : boxes_) most = std::max(most, bytes_for(box));
    return most;
  }

  void run(std::byte* workspace) const {
    FaultSearch search(p_);
    for (const Box& box : boxes_) {
      for (int window = 0; window < std::ssize(windows_); ++window) {
        search.submit_after(launches(box, window, workspace));
      }
    }
    search.submit_rest();
  }

 private:
  [[nodiscard]] int64_t bytes_for(const Box& box) const {
    return partials_at(unplaced_memory(), p_, box, partials_).bytes +
           Stored(unplaced_memory(), {p_, box, scheme_.grid}, scheme_.scores).bytes();
  }

  /// In bytes, with arithmetic and workgroups brought to that scale.
  [[nodiscard]] double excess_of(const Box& box) const {
    int64_t bytes = beyond_workspace(bytes_for(box), facts_);
    for (int window = 0; window < std::ssize(windows_); ++window) {
      for (const Launch& each : launches(box, window, unplaced_memory())) {
        bytes += each.excess(facts_);
      }
    }
    const Pass pass{p_, box, scheme_.grid};
    const int64_t workgroups = pass.tiles() * scheme_.grid.splits * scheme_.grid.slices;
    bytes += std::max<int64_t>(workgroups - kMostWorkgroups, 0);

    const auto [outer, tokens, heads] = pass.query_ranges();
    const double queries = std::min(static_cast<double>(outer.size()) * tokens.size(),
                                    static_cast<double>(box.sequences.size()) * box.queries.size());
    const double rows = queries * box.kv_heads.size() * box.members.size();
    // A tile that matrices cannot take is computed without them.
    const double efficiency = std::min(scheme_.efficiency, 1.0);
    const double flops =
        2.0 * (p_.d + p_.dv) * static_cast<double>(keys_per_row(p_)) * rows / efficiency;
    const double overload = flops / capacity_of(facts_).flops_per_submission - 1;
    // One tile is never too long, since a part of it would take the same time.
    const bool is_too_long = overload > 0 && rows > scheme_.grid.tile_rows;
    return static_cast<double>(bytes) +
           (is_too_long ? overload * static_cast<double>(facts_.binding_bytes) : 0);
  }

  /// The last window's include the merge.
  [[nodiscard]] std::vector<Launch> launches(Box box, int window, std::byte* workspace) const {
    box.pages = windows_[window].pages;
    box.keys = windows_[window].keys;
    const Partials partials = partials_at(workspace, p_, box, partials_);
    Pass pass{p_, box, scheme_.grid, partials_ > 0 ? &partials : nullptr,
              window * scheme_.grid.splits};
    if (window > 0) pass.problem.extra.index_count = 0;
    std::vector<Launch> all;
    if (scheme_.scores == Scores::fused) {
      all.push_back(pass.launch(kernel_));
    } else {
      all = materializing(pass, Stored(workspace + partials.bytes, pass, scheme_.scores));
    }
    if (partials_ > 0 && window + 1 == std::ssize(windows_)) {
      all.push_back(merge_launch(p_, box, partials));
    }
    return all;
  }

  [[nodiscard]] std::vector<Launch> materializing(Pass pass, const Stored& stored) const {
    Kernel score_pass = pass_of(kernel_, "score_pass", {"V_", "OUT_"});
    score_pass.constants.push_back({"OUT_VECTORS", 1});
    Pass scoring{p_, pass.box, pass.grid};
    scoring.problem.qkv_bias.v = {};
    scoring.problem.v.data = scoring.problem.out.data = scoring.problem.lse.data = nullptr;
    scoring.grid.slices = 1;
    scoring.grid.splits = ceil_div(std::max(stored.blocks, 1), kBlocksPerScoring);
    std::vector all{stored.in(scoring.launch(score_pass), kOut, kAux)};

    if (!stored.folds) {
      scoring.problem.q.data = scoring.problem.k.data = nullptr;
      scoring.grid.slices = pass.grid.tile_rows;
      scoring.grid.splits = 1;
      const Kernel softmax{"softmax_pass",
                           {{"THREADS", kThreads},
                            {"HELD", kHeldVectors},
                            {"ROWS", pass.grid.tile_rows},
                            {"KEYS", pass.grid.step_keys},
                            {"OUT_VECTORS", 1}}};
      all.push_back(stored.in(scoring.launch(softmax), kOut, kAux));
    }
    pass.problem.q.data = pass.problem.k.data = nullptr;
    pass.problem.qkv_bias.q = pass.problem.qkv_bias.k = {};
    Kernel value_pass =
        pass_of(kernel_, "value_pass", {"Q_", "K_", "GENERAL", "BIAS_", "BLOCK_MASK", "WIDE"});
    value_pass.constants.push_back({"Q_VECTORS", 1});
    all.push_back(stored.in(pass.launch(value_pass), kQ, kK));
    return all;
  }

  const Problem& p_;
  const Scheme& scheme_;
  const Facts& facts_;
  Box whole_;
  Kernel kernel_;
  std::vector<Box> windows_;
  std::vector<Box> boxes_;
  /// Of each row. Zero if the kernel writes the output itself.
  int partials_ = 0;
};

}  // namespace

Capacity capacity_of(const Facts& facts) {
  if (facts.power == Power::discrete) return kDiscrete;
  return facts.power == Power::integrated ? kIntegrated : kSoftware;
}

int64_t keys_per_row(const Problem& p) {
  const int64_t window =
      std::min<int64_t>(p.before, kMaxCount) + std::min<int64_t>(p.after, kMaxCount) + 1;
  return (p.indices ? p.index_count : std::min<int64_t>(p.max_keys, window)) + p.extra.index_count;
}

size_t workspace_bytes(const Problem& p, const Scheme& scheme) {
  return Work(p, scheme).workspace_bytes();
}

void attend(const Problem& p, const Scheme& scheme, std::byte* workspace) {
  Work(p, scheme).run(workspace);
  if (p.q_offsets) clear_padding(p);
}

}  // namespace foveal::webgpu
