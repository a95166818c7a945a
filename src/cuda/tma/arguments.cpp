#include "cuda/tma/arguments.hpp"

#include <algorithm>
#include <numeric>

#include "core/fail.hpp"

namespace foveal::cuda {
namespace {

constexpr int64_t kAlignment = 16;

CUtensorMap slab_map(const TmaArguments& args, const Rows& rows, int channels, int queries) {
  return tensor_map(rows, args.problem.heads, channels, queries,
                    args.schedule.tiling.slab_heads.value());
}

}  // namespace

CUtensorMap tensor_map(const Rows& rows, int heads, int channels, int box_tokens, int box_heads) {
  static const auto encode = FOVEAL_DRIVER(cuTensorMapEncodeTiled);
  const auto unsigned_of = [](int64_t n) { return static_cast<uint64_t>(n); };
  // TMA moves 16-bit units, which are pairs of fp8 channels.
  channels = channels * stride_bytes(rows.dtype) / 2;
  const std::array sizes{unsigned_of(channels), unsigned_of(heads), unsigned_of(rows.token_count),
                         unsigned_of(rows.outer_count)};
  const std::array strides{unsigned_of(rows.head_stride), unsigned_of(rows.token_stride),
                           unsigned_of(rows.outer_stride)};
  const std::array<uint32_t, 4> box{kPanelChannels, static_cast<uint32_t>(box_heads),
                                    static_cast<uint32_t>(box_tokens), 1};
  const std::array<uint32_t, 4> steps{1, 1, 1, 1};
  const auto promotion = channels >= 2 * kPanelChannels ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                                        : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), rows.data, sizes.data(),
             strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(ErrorKind::device, "CUDA could not describe a tensor to TMA: driver error {}",
         static_cast<int>(status));
  }
  return map;
}

Refusal misfit(const char* name, const Rows& rows) {
  if (rows.outer_count == 0 || rows.token_count == 0) return std::nullopt;
  bool fits =
      rows.has_adjacent_channels() && reinterpret_cast<std::uintptr_t>(rows.data) % kAlignment == 0;
  for (const int64_t stride : {rows.outer_stride, rows.token_stride, rows.head_stride}) {
    fits = fits && stride >= 0 && stride < kTmaStrideLimit && stride % kAlignment == 0;
  }
  if (fits) return std::nullopt;
  return fmt::format("it needs contiguous, 16-byte aligned rows and no negative stride in {}",
                     name);
}

Refusal misfit(const Problem& p, bool has_fp8_cache) {
  const DType cache = has_fp8_cache ? DType::fp8 : p.q.dtype;
  const bool is_narrow = p.q.dtype == DType::f16 || p.q.dtype == DType::bf16;
  const bool q_fits = is_narrow || (p.q.dtype == DType::fp8 && has_fp8_cache);
  if (!q_fits || p.k.dtype != cache || p.v.dtype != cache) {
    return fmt::format(
        "it needs {}, not {}, {} and {}",
        has_fp8_cache ? "k and v in fp8 and q in 16 bits or fp8" : "q, k and v all f16 or all bf16",
        name(p.q.dtype), name(p.k.dtype), name(p.v.dtype));
  }
  if (p.d % 8 != 0 || p.dv % 8 != 0) {
    return fmt::format("it needs head sizes in multiples of 8, not {} and {}", p.d, p.dv);
  }
  for (const auto& [label, rows] :
       {std::pair{"q", &p.q}, {"k", &p.k}, {"v", &p.v}, {"out", &p.out}}) {
    if (Refusal reason = misfit(label, *rows)) return reason;
  }
  return std::nullopt;
}

bool has_plain_scores(const Problem& p, bool reads_mask_bits) {
  const bool has_mask = (p.mask || p.block_mask) && !reads_mask_bits;
  const bool has_options = p.softcap != 0 || p.alibi || p.bias || p.tree_mask || has_mask;
  return !has_options && p.scale >= 0x1p-30F && p.scale <= 0x1p30F;
}

bool is_in_reach_of_gathers(const Problem& p) {
  return std::ranges::all_of(std::array{&p.k, &p.v}, [](const Rows* rows) {
    return 1.0 * rows->outer_count * rows->outer_stride +
               1.0 * rows->token_count * rows->token_stride <
           0x1p36;
  });
}

int box_keys(const Problem& p, int block_keys) {
  return p.page_table ? std::gcd(p.k.token_count, block_keys) : block_keys;
}

Rows bias_rows(const Problem& p) {
  return {.data = p.bias.data,
          .outer_stride = p.bias.strides[0],
          .token_stride = p.bias.strides[2],
          .head_stride = p.bias.strides[1],
          .channel_stride = p.bias.strides[3],
          .outer_count = p.batch,
          .token_count = p.max_queries,
          .dtype = p.bias.dtype,
          .scales = {}};
}

TmaArguments describe(const Problem& p, const Schedule& schedule, int box_keys) {
  // TMA cannot describe an empty tensor. With no keys every copy is out of bounds, so any will do.
  const auto key_map = [&](const Rows& rows, int channels) {
    return rows.outer_count == 0 || rows.token_count == 0
               ? tensor_map(p.q, p.heads, p.d, box_keys, 1)
               : tensor_map(rows, p.kv_heads, channels, box_keys, 1);
  };
  TmaArguments args{};
  args.problem = p;
  args.schedule = schedule;
  args.box_keys = box_keys;
  args.page_size = Divisor(std::max(p.k.token_count, 1));
  args.q = slab_map(args, p.q, p.d, schedule.prefixes ? 1 : schedule.tiling.slab_queries);
  args.k = key_map(p.k, p.d);
  args.v = key_map(p.v, p.dv);
  return args;
}

void describe_output(TmaArguments& args) {
  const Problem& p = args.problem;
  args.out = slab_map(args, p.out, p.dv, args.schedule.tiling.slab_queries);
  if (args.stores_by_query()) args.out_by_query = slab_map(args, p.out, p.dv, 1);
}

void describe_bias(TmaArguments& args) {
  args.bias = slab_map(args, bias_rows(args.problem), args.problem.max_keys,
                       args.schedule.tiling.slab_queries);
}

}  // namespace foveal::cuda
