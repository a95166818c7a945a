#include <vector>

#include "core/argument.hpp"
#include "core/block_mask_problem.hpp"
#include "core/fail.hpp"
#include "core/validate.hpp"
#include "core/validate_block_mask.hpp"

namespace foveal {
namespace {

using Pass = BlockMaskProblem::Pass;

BlockMaskProblem read_target(Pass pass, const BlockMask& to, std::string_view source_name,
                             const Tensor& source) {
  BlockMaskProblem p{.device = source.device,
                     .pass = pass,
                     .to = read_block_mask(to, source.device, source_name),
                     .queries = static_cast<int>(to.queries)};
  for (int axis = 0; axis < 4; ++axis) p.shape[axis] = static_cast<int>(to.blocks.shape[axis]);
  if (pass == Pass::pack && !to.bits) bad_value("block_mask's bits are missing, expected room");
  const Argument written = pass == Pass::pack
                               ? Argument("block_mask's bits", *to.bits, p.device)
                               : Argument("block_mask's blocks", to.blocks, p.device);
  written.expect_distinct_elements().expect_apart_from(source_name, source);
  if (pass == Pass::pack) written.expect_apart_from("its blocks", to.blocks);
  return p;
}

BlockMaskProblem read_dense(Pass pass, const Tensor& mask, const BlockMask& to) {
  const Argument dense("mask", mask, mask.device);
  BlockMaskProblem p = read_target(pass, to, "mask", mask);
  dense.expect_dtype({DType::boolean})
      .expect_broadcast(std::array<int64_t, 4>{p.shape[0], p.shape[1], to.queries, to.keys},
                        "[b, h, queries, keys]");
  Argument("block_mask's blocks", to.blocks, p.device).expect_dtype({DType::i32});
  p.mask = dense.view<4>();
  return p;
}

void run(const BlockMaskProblem& p, const Context& context) {
  const Backend& backend = backend_for(p.device.kind);
  raise_reported_fault(backend, p.device);
  if (p.items() > 0) backend.make_block_mask(p, context);
}

bool is_row_major(const Tensor& t) {
  const Tensor packed = Tensor::contiguous(t.data, t.dtype, t.sizes());
  for (int axis = 0; axis < t.rank; ++axis) {
    if (t.shape[axis] > 1 && t.strides[axis] != packed.strides[axis]) return false;
  }
  return true;
}

}  // namespace

void Backend::make_block_mask(const BlockMaskProblem& /*problem*/,
                              const Context& /*context*/) const {
  fail(ErrorKind::unsupported,
       "the {} back end makes no block mask: make it on the host, and copy its arrays over",
       name(kind()));
}

void list_blocks(const Tensor& lists, const std::optional<Tensor>& counts, const BlockMask& to,
                 const Context& context) {
  const Argument listed("lists", lists, lists.device);
  BlockMaskProblem p = read_target(Pass::list, to, "lists", lists);
  listed.expect_dtype({DType::i32})
      .expect_shape({p.shape[0], p.shape[1], p.shape[2], Argument::kAny},
                    "[b, h, query blocks, n]");
  p.lists = listed.view<4>();
  p.list_length = listed.size(-1);
  if (counts) {
    const Argument given("counts", *counts, p.device, "lists");
    given.expect_dtype({DType::i32})
        .expect_shape({p.shape[0], p.shape[1], p.shape[2]}, "[b, h, query blocks]")
        .expect_apart_from("block_mask's blocks", to.blocks);
    p.counts = given.view<3>();
  }
  if (p.device.kind == DeviceKind::cpu) check_index_values(p);
  run(p, context);
}

int64_t sort_blocks(const Tensor& mask, const BlockMask& to, const Context& context) {
  const BlockMaskProblem p = read_dense(Pass::sort, mask, to);
  if (p.items() > kMaxCount) {
    bad_value("block_mask has {} blocks, expected at most {}", p.items(), kMaxCount);
  }
  if (p.items() == 0) return 0;
  if (!is_row_major(to.blocks)) bad_value("block_mask's blocks have gaps, expected row-major ones");
  const Backend& backend = backend_for(p.device.kind);
  if (backend.is_capturing(p.device, context)) {
    bad_value(
        "a graph is being captured, expected a block mask that was sorted before: sorting "
        "waits for the device");
  }
  run(p, context);

  std::vector<int32_t> entries(p.items());
  const size_t bytes = entries.size() * sizeof(int32_t);
  backend.copy(entries.data(), to.blocks.data, bytes, p.device, context);
  int partial_blocks = 0;
  for (int32_t& entry : entries) {
    if (entry == MaskBlocks::kFirstPartial) entry += partial_blocks++;
  }
  backend.copy(to.blocks.data, entries.data(), bytes, p.device, context);
  return partial_blocks;
}

void pack_blocks(const Tensor& mask, const BlockMask& to, const Context& context) {
  run(read_dense(Pass::pack, mask, to), context);
}

}  // namespace foveal
