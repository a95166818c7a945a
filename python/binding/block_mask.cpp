#include "block_mask.hpp"

#include "errors.hpp"
#include "options.hpp"

namespace foveal::python {
namespace {

/// A mask without its arrays, from (queries, keys, block_queries, block_keys).
BlockMask sized(nb::handle sizes) {
  return {.queries = to_integer("queries", sizes[0]),
          .keys = to_integer("keys", sizes[1]),
          .block_queries = to_integer("block_queries", sizes[2]),
          .block_keys = to_integer("block_keys", sizes[3])};
}

/// The sizes are checked when the arrays are there.
std::int64_t count_blocks(std::int64_t length, std::int64_t block) {
  return length < 1 || block < 1 ? 0 : (length - 1) / block + 1;
}

std::int64_t size_from_end(const Tensor& t, int axis) {
  return t.rank + axis < 0 ? 1 : t.shape[t.rank + axis];
}

Result allocate_blocks(Arrays& arrays, const Tensor& like, DType dtype, BlockMask& mask) {
  const std::array shape{size_from_end(like, -4), size_from_end(like, -3),
                         count_blocks(mask.queries, mask.block_queries),
                         count_blocks(mask.keys, mask.block_keys)};
  Result blocks = arrays.allocate(dtype, shape);
  mask.blocks = blocks.tensor;
  return blocks;
}

nb::object call_list_blocks(nb::handle given_lists, nb::handle given_counts, nb::handle sizes) {
  Arrays arrays;
  const Tensor lists = arrays.view({"lists", "int32"}, given_lists);
  const std::optional<Tensor> counts = arrays.view_given({"counts", "int32"}, given_counts);
  BlockMask mask = sized(sizes);
  const Result blocks = allocate_blocks(arrays, lists, DType::boolean, mask);
  arrays.run([&](const Context& context) { list_blocks(lists, counts, mask, context); });
  return arrays.finish(blocks);
}

/// Returns (blocks, bits).
nb::tuple call_sort_blocks(nb::handle given, nb::handle sizes) {
  constexpr std::int64_t kWordKeys = 32;
  Arrays arrays;
  const Tensor dense = arrays.view({"mask", "bool"}, given);
  BlockMask mask = sized(sizes);
  const Result blocks = allocate_blocks(arrays, dense, DType::i32, mask);
  std::int64_t partial_blocks = 0;
  arrays.run([&](const Context& context) { partial_blocks = sort_blocks(dense, mask, context); });

  const Result bits = arrays.allocate(
      DType::i32,
      std::array{partial_blocks, mask.block_queries, count_blocks(mask.block_keys, kWordKeys)});
  mask.bits = bits.tensor;
  if (partial_blocks > 0)
    arrays.run([&](const Context& context) { pack_blocks(dense, mask, context); });
  return nb::make_tuple(arrays.finish(blocks), arrays.finish(bits));
}

}  // namespace

BlockMask to_block_mask(Arrays& arrays, nb::handle value) {
  static const nb::handle type =
      nb::object(nb::module_::import_("foveal._block_mask").attr("BlockMask")).release();
  if (!nb::isinstance(value, type)) {
    wrong_type("block_mask", value,
               "a foveal.BlockMask: make one with its from_dense, from_lists or from_flex");
  }
  BlockMask mask = sized(value.attr("sizes"));
  mask.blocks = arrays.view({"block_mask's blocks", "bool or int32"}, value.attr("blocks"));
  mask.bits = arrays.view_given({"block_mask's bits", "int32"}, value.attr("bits"));
  if (mask.blocks.dtype == DType::i32 && !mask.bits) {
    refuse(PyExc_ValueError,
           "block_mask has int32 blocks and no bits, which would hide its partial blocks: expected "
           "their bits, or bool blocks");
  }
  return mask;
}

void define_block_mask(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("list_blocks", call_list_blocks, any, any, any);
  module.def("sort_blocks", call_sort_blocks, any, any);
}

}  // namespace foveal::python
