#include "cpu/backend.hpp"

#include <memory>
#include <new>
#include <utility>

#include "core/fail.hpp"
#include "core/move_problem.hpp"
#include "cpu/block_mask.hpp"
#include "cpu/isa.hpp"
#include "cpu/routes.hpp"
#include "cpu/sum.hpp"
#include "cpu/thread_pool.hpp"
#include "platform/per_thread.hpp"

namespace foveal::cpu {
namespace {

/// A block of memory starts with its size.
struct alignas(kWorkspaceAlignment) Block {
  size_t bytes;
};

struct FreeBlock {
  void operator()(Block* block) const {
    ::operator delete (block, std::align_val_t{alignof(Block)});
  }
};

/// A thread keeps its last workspace, as fresh pages would cost a small call more than its work.
auto& spare_block() { return platform::per_thread<std::unique_ptr<Block, FreeBlock>>(); }
constexpr size_t kMostSpareBytes = size_t{64} << 20;

/// Calls `work(slot)` for each token of `rows`, which takes about `seconds`.
template <class Work>
void for_each_token(const Rows& rows, double seconds, const Context& context, const Work& work) {
  const int64_t tokens = int64_t{rows.outer_count} * rows.token_count;
  ThreadPool& pool = pool_of(context);
  const int workers = threads_worth(static_cast<double>(tokens) * seconds, pool.size());
  parallel_for(pool, workers, tokens, 1 + tokens / (int64_t{8} * workers), [&](int, int64_t index) {
    work(Slot{static_cast<int>(index / rows.token_count),
              static_cast<int>(index % rows.token_count)});
  });
}

/// For one element.
constexpr double kSecondsToEncode = 1e-9;

template <class Update>
void update_scales(const ConvertProblem& p, const Update& update) {
  for (int64_t index = 0; index < p.scale_count(); ++index) {
    store(p.scale_at(index), update(load<float>(p.scale_at(index))));
  }
}

class CpuBackend final : public Backend {
 public:
  [[nodiscard]] DeviceKind kind() const override { return DeviceKind::cpu; }
  [[nodiscard]] std::span<const Route> routes() const override { return cpu::routes(); }
  [[nodiscard]] std::vector<std::string> device_names() const override {
    return {fmt::format("CPU ({})", current_isa().name)};
  }

  [[nodiscard]] int threads(const Context& context) const override {
    return pool_of(context).size();
  }

  [[nodiscard]] std::byte* allocate(size_t bytes, Device /*device*/,
                                    const Context& /*context*/) const override {
    auto& spare = spare_block();
    if (spare && spare->bytes >= bytes) return reinterpret_cast<std::byte*>(spare.release() + 1);
    spare.reset();
    void* memory = bytes > std::numeric_limits<size_t>::max() / 2
                       ? nullptr
                       : ::operator new (sizeof(Block) + bytes, std::align_val_t{alignof(Block)},
                                         std::nothrow);
    if (memory == nullptr) fail(ErrorKind::out_of_memory, "cannot allocate {} bytes", bytes);
    return reinterpret_cast<std::byte*>(new (memory) Block{bytes} + 1);
  }
  void release(std::byte* memory, Device /*device*/,
               const Context& /*context*/) const noexcept override {
    std::unique_ptr<Block, FreeBlock> block(reinterpret_cast<Block*>(memory) - 1);
    if (block->bytes <= kMostSpareBytes) spare_block() = std::move(block);
  }
  void copy(void* to, const void* from, size_t bytes, Device /*device*/,
            const Context& /*context*/) const override {
    std::memcpy(to, from, bytes);
  }

  void merge(const MergeProblem& p, const Context& context) const override {
    const auto kernel = current_isa().kernels->merge;
    const double seconds = static_cast<double>(p.parts.size()) * p.heads * (20e-9 + p.dv * 0.2e-9);
    for_each_token(p.merged.out, seconds, context, [&](Slot slot) { kernel(p, slot); });
  }

  void convert(const ConvertProblem& p, const Context& context) const override {
    const Kernels& kernels = *current_isa().kernels;
    if (p.fits_shared_scales) {
      update_scales(p, [](float) { return 0.0F; });
      // On one thread, as tokens share the scales.
      for_each_token(p.rows.from, 0, context, [&](Slot slot) { kernels.measure(p, slot); });
      update_scales(p, [&](float largest) { return p.fitted(largest); });
    }
    clear_scale_padding(p.rows.to, 0, 1);
    const double seconds = kSecondsToEncode * p.heads * p.rows.channels;
    for_each_token(p.rows.from, seconds, context, [&](Slot slot) { kernels.convert(p, slot); });
  }

  void sum(const SumProblem& p, const Context& context) const override { cpu::sum(p, context); }
  void make_block_mask(const BlockMaskProblem& p, const Context& context) const override {
    cpu::make_block_mask(p, context);
  }

  void append(const AppendProblem& p, const Context& context) const override {
    const auto kernel = current_isa().kernels->append;
    const double seconds = kSecondsToEncode * p.heads * (p.k.channels + p.v.channels) +
                           kSecondsToEncode * p.q_heads * p.q.channels;
    const Rows& longest = p.q.from.token_count > p.k.from.token_count ? p.q.from : p.k.from;
    for_each_token(longest, seconds, context, [&](Slot slot) { kernel(p, slot); });
    for (int index = 0; p.new_lengths && index < p.batch; ++index) write_new_length(p, index);
  }

  void move(const MoveProblem& p, const Context& context) const override {
    constexpr double kSecondsForByte = 0.2e-9;
    // A thread takes whole entries, since the rows of a page may share a scale.
    const Rows entries{.outer_count = 1, .token_count = p.entries, .scales = {}};
    const int64_t rows = int64_t{p.span} * p.heads;
    const double seconds = kSecondsForByte * static_cast<double>(rows) * p.row_scratch_bytes();
    for (const MovePass pass : {MovePass::save, MovePass::place}) {
      for_each_token(entries, seconds, context, [&](Slot entry) {
        for (int64_t row = 0; row < rows; ++row) move_row(p, pass, entry.token * rows + row);
      });
    }
  }
};

}  // namespace

const Backend& backend() {
  static const CpuBackend instance;
  return instance;
}

}  // namespace foveal::cpu
