#include "core/sequence.hpp"
#include "core/validate.hpp"
#include "cuda/ops/qkv_bias.hpp"
#include "cuda/ops/row_kernel.cuh"

namespace foveal::cuda {
namespace {

/// The adjacent channels that one thread takes.
constexpr int kPiece = 8;
constexpr int kPieceThreads = 256;
constexpr int kWidestLoad = 16;

/// `to = share * (from + bias)`, for each row of q or of the output.
struct Shift {
  Rows from;
  Rows to;
  View<2> bias;
  int heads = 0;
  /// The heads that share a row of `bias`.
  int group = 1;
  int channels = 0;

  [[nodiscard]] FOVEAL_SHARED int64_t pieces() const {
    return row_count(to, heads) * ceil_div(channels, kPiece);
  }
};

struct Arguments {
  Problem problem;
  Shift shift;
  /// Of the keys alone, and without their bias unless a cap has taken it. Absent before attention.
  View<3> keys_lse{};
  View<3> key_dots{};
};

/// The keys' share of a row's weight. Stores the row's `lse` if asked to.
FOVEAL_DEVICE float close_row(const Arguments& args, Slot slot, int head, bool stores_lse) {
  const Problem& p = args.problem;
  const float keys = load<float>(args.keys_lse.at(slot.outer, slot.token, head));
  const bool lacks_dot = args.key_dots && p.softcap == 0 && keys != -kInfinity;
  const float term = lacks_dot ? p.scale * args.key_dots.number(slot.outer, slot.token, head) : 0;
  float share = keys == -kInfinity ? 0 : 1;
  float lse = keys + term;
  if (p.sinks && slot.token < first_padding_token(p)) {
    const float sink = p.sinks.number(head);
    const float lead = keys == -kInfinity ? keys : (keys - sink) + term;
    share = 1 / (1 + expf(-lead));
    lse = (lead > 0 ? lse : sink) + log1pf(expf(-fabsf(lead)));
  }
  if (p.lse && stores_lse) store(p.lse.at(slot.outer, slot.token, head), lse);
  return share;
}

template <DType T, class Change>
FOVEAL_DEVICE void change_whole_piece(const std::byte* from, std::byte* to, Change change) {
  constexpr int kBytes = stride_bytes(T);
  struct alignas(kWidestLoad) Piece {
    std::byte bytes[kPiece * kBytes];
  };
  auto piece = load<Piece>(from);
  FOVEAL_UNROLL
  for (int i = 0; i < kPiece; ++i) {
    std::byte* element = piece.bytes + i * kBytes;
    store_number(element, T, change(i, load_number(element, T)));
  }
  store(to, piece);
}

/// With `Whole`, both sides are aligned rows of whole pieces of `T`.
template <bool Whole, DType T = DType::f32>
__global__ void __launch_bounds__(kPieceThreads)
    shift_kernel(const __grid_constant__ Arguments args) {
  await_previous_kernel();
  const Shift& s = args.shift;
  const int64_t piece = int64_t{blockIdx.x} * kPieceThreads + threadIdx.x;
  if (piece >= s.pieces()) return;
  const int64_t row = piece / ceil_div(s.channels, kPiece);
  const int64_t token = row / s.heads;
  const int first = static_cast<int>(piece - row * ceil_div(s.channels, kPiece)) * kPiece;
  const auto head = static_cast<int>(row - token * s.heads);
  const Slot slot{static_cast<int>(token / s.to.token_count),
                  static_cast<int>(token % s.to.token_count)};

  const float share = args.keys_lse ? close_row(args, slot, head, first == 0) : 1;
  const std::byte* terms = s.bias.at(head / s.group, first);
  const auto shifted = [&](int i, float x) {
    if (s.bias) x += load_number(terms + i * s.bias.strides[1], s.bias.dtype);
    return share == 0 ? 0 : share * x;
  };
  std::byte* to = s.to.row(slot, head) + first * s.to.channel_stride;
  if constexpr (Whole) {
    change_whole_piece<T>(s.from.row(slot, head) + first * stride_bytes(T), to, shifted);
  } else {
    for (int i = 0; i < min(kPiece, s.channels - first); ++i) {
      store_number(to + i * s.to.channel_stride, s.to.dtype,
                   shifted(i, s.from.number(slot, head, first + i)));
    }
  }
}

__global__ void __launch_bounds__(kRowThreads)
    key_dots_kernel(const __grid_constant__ Arguments args) {
  await_previous_kernel();
  const Problem& p = args.problem;
  const ProjectionBias& bias = p.qkv_bias;
  for_each_row(p.q, p.heads, [&](Slot slot, int head) {
    float dot = 0;
    for_each_channel(p.d, [&](int c) {
      const float q = p.q.number(slot, head, c) + (bias.q ? bias.q.number(head, c) : 0);
      dot += q * bias.k.number(head / p.group(), c);
    });
    for (int step = 1; step < kWarpSize; step *= 2) dot += __shfl_xor_sync(kWholeWarp, dot, step);
    if (lane_index() == 0) store(args.key_dots.at(slot.outer, slot.token, head), dot);
  });
}

bool is_aligned(const Rows& rows) {
  const auto offsets = reinterpret_cast<int64_t>(rows.data) | rows.outer_stride |
                       rows.token_stride | rows.head_stride;
  return rows.has_adjacent_channels() && offsets % kWidestLoad == 0;
}

void queue_shift(const Arguments& args, const Context& context) {
  using enum DType;
  const Shift& s = args.shift;
  auto* kernel = shift_kernel<false>;
  if (s.from.dtype == s.to.dtype && s.channels % kPiece == 0 && is_aligned(s.from) &&
      is_aligned(s.to)) {
    if (s.to.dtype == f32) kernel = shift_kernel<true, f32>;
    if (s.to.dtype == f16) kernel = shift_kernel<true, f16>;
    if (s.to.dtype == bf16) kernel = shift_kernel<true, bf16>;
  }
  const Grid grid{static_cast<int>(ceil_div<int64_t>(s.pieces(), kPieceThreads)), kPieceThreads};
  launch(kernel, args, grid, args.problem.device, context);
}

class BiasPasses final : public Passes {
 public:
  BiasPasses(const Problem& p, Arena& arena);

  [[nodiscard]] const Problem& inner() const override { return inner_; }
  [[nodiscard]] double seconds(double inner_seconds) const override;
  void queue_before(const Context& context) const override;
  void queue_after(const Context& context) const override;

 private:
  const Problem& p_;
  Problem inner_;
  View<3> key_dots_;
  bool has_pass_after_;
};

BiasPasses::BiasPasses(const Problem& p, Arena& arena)
    : p_(p), inner_(p), has_pass_after_(p.qkv_bias.v || (p.feels_key_bias() && p.softcap == 0)) {
  const auto take = [&](int64_t row_bytes) {
    return arena.take(row_count(p.q, p.heads) * row_bytes);
  };
  const auto take_floats = [&] {
    const int64_t token = int64_t{p.heads} * sizeof(float);
    return View<3>{
        take(sizeof(float)), {p.q.token_count * token, token, sizeof(float)}, DType::f32, true};
  };
  inner_.qkv_bias = {};
  if (p.qkv_bias.q) {
    Problem like_q = p;
    like_q.dv = p.d;
    inner_.q = plain_output(like_q, float_dtype(p.q.dtype));
    inner_.q.data = take(inner_.q.head_stride);
  }
  if (p.feels_key_bias()) key_dots_ = take_floats();
  if (p.softcap != 0) inner_.qkv_bias.key_dots = key_dots_;
  if (has_pass_after_) {
    inner_.lse = take_floats();
    inner_.sinks = {};
  }
}

double BiasPasses::seconds(double inner_seconds) const {
  constexpr double kSecondsToStart = 1.5e-6;
  const auto pass = [&](int channels) {
    const auto bytes = 2 * row_count(p_.q, p_.heads) * row_bytes(p_.out.dtype, channels);
    return kSecondsToStart + static_cast<double>(bytes) / gpu(p_.device).memory_rate;
  };
  return (p_.qkv_bias.q ? pass(p_.d) : 0) + (key_dots_ ? pass(p_.d) : 0) +
         (has_pass_after_ ? pass(p_.dv) : 0) + inner_seconds;
}

void BiasPasses::queue_before(const Context& context) const {
  const DeviceScope scope(p_.device);
  if (key_dots_) {
    launch(key_dots_kernel, Arguments{.problem = p_, .shift = {}, .key_dots = key_dots_},
           grid_for_rows(row_count(p_.q, p_.heads), p_.device), p_.device, context);
  }
  if (p_.qkv_bias.q) queue_shift({p_, {p_.q, inner_.q, p_.qkv_bias.q, p_.heads, 1, p_.d}}, context);
}

void BiasPasses::queue_after(const Context& context) const {
  if (!has_pass_after_) return;
  const DeviceScope scope(p_.device);
  const Shift shift{p_.out, p_.out, p_.qkv_bias.v, p_.heads, p_.group(), p_.dv};
  queue_shift({p_, shift, inner_.lse, key_dots_}, context);
}

}  // namespace

std::unique_ptr<Passes> bias_passes(const Problem& p, Arena& arena) {
  if (!p.qkv_bias) return nullptr;
  return std::make_unique<BiasPasses>(p, arena);
}

}  // namespace foveal::cuda
