// What the CPU's backward route promises beyond the conformance suite.
#include "verify/backward.hpp"

#include "conformance/suite.hpp"
#include "core/backward.hpp"
#include "cpu/isa.hpp"

namespace foveal::verify {
namespace {

using enum DType;

class CpuBackward : public testing::Test {
 protected:
  void TearDown() override {
    cpu::use_isa("");
    set_num_threads(0);
  }

  const Route& route_ = *find_route("cpu.backward").second;
};

TEST_F(CpuBackward, EachInstructionSetIsRight) {
  for (const cpu::Isa& isa : cpu::host_isas()) {
    cpu::use_isa(isa.name);
    for (int seed = 0; seed < scaled(12); ++seed) {
      const Outcome outcome = try_route(route_, {}, backward_sample(draw_case(80000 + seed)));
      EXPECT_EQ(outcome.refusal, std::nullopt);
      EXPECT_EQ(outcome.failure, "") << isa.name;
    }
  }
}

TEST_F(CpuBackward, VariantsAndThreadsGiveTheSameBits) {
  set_num_threads(3);
  for (const char* axes : {"", "1hqk", "b11k"}) {
    const Sample sample = backward_sample({.batch = 2,
                                           .queries = 330,
                                           .keys = 390,
                                           .heads = 4,
                                           .kv_heads = 2,
                                           .d = 8,
                                           .dtype = f32,
                                           .causal = true,
                                           .bias = axes,
                                           .sinks = true});
    const BackwardProblem p = validate(sample.call, *sample.gradients);
    const auto bits_of = [&](Variant variant) {
      run({&backend_for(DeviceKind::cpu), &route_, variant}, p, {});
      std::vector<std::byte> bits;
      for_each_written(*sample.gradients, [&](std::string_view /*name*/, const Tensor& gradient) {
        const Block& block = sample.memory.blocks()[sample.memory.block_of(gradient)];
        bits.insert(bits.end(), block.data(), block.data() + block.bytes);
        std::fill_n(block.data(), block.bytes, kPoison);
      });
      return bits;
    };
    const std::vector first = bits_of({});
    for (int run = 0; run < scaled(10); ++run) {
      EXPECT_TRUE(bits_of({run % 2, 1, 1 + run % 3}) == first)
          << "bias " << axes << ", run " << run;
    }
  }
}

TEST_F(CpuBackward, OneKeyHeadIsSharedAmongThreadsInLinearMemory) {
  set_num_threads(4);
  const auto problem_of = [](int tokens) {
    // Only the shapes are read.
    BackwardProblem p;
    p.batch = p.heads = p.kv_heads = p.q.outer_count = 1;
    p.d = p.dv = 64;
    p.max_queries = p.max_keys = p.q.token_count = tokens;
    p.operation = Operation::backward;
    return p;
  };
  EXPECT_EQ(own_variant(route_, problem_of(8192), {}), (Variant{1, 1, 4}));
  for (const int tile : {0, 1}) {
    EXPECT_LE(route_.workspace_bytes(problem_of(1 << 16), {tile}, {}),
              2 * route_.workspace_bytes(problem_of(1 << 15), {tile}, {}));
  }
}

TEST_F(CpuBackward, OneWorkspaceServesAnyLengths) {
  std::vector<int32_t> offsets{0, 2000, 4000};
  std::vector<int32_t> lengths(2);
  std::vector<float> memory(size_t{9} * 4000 * 8);
  const auto array = [&](size_t index, std::initializer_list<int64_t> shape) {
    return Tensor::contiguous(&memory[index * 4000 * 8], f32, shape);
  };
  const auto rows = [&](size_t index) { return array(index, {4000, 1, 8}); };
  const Call call{.q = rows(0),
                  .k = rows(1),
                  .v = rows(2),
                  .out = rows(3),
                  .lse = array(4, {4000, 1}),
                  .kv_lengths = Tensor::contiguous(lengths.data(), i32, {2}),
                  .q_offsets = Tensor::contiguous(offsets.data(), i32, {3}),
                  .kv_offsets = Tensor::contiguous(offsets.data(), i32, {3})};
  const auto bytes_at = [&](int first, int second) {
    lengths[0] = first;
    lengths[1] = second;
    return backward_workspace_bytes(call,
                                    {.out = rows(5), .q = rows(6), .k = rows(7), .v = rows(8)});
  };
  for (const int threads : {1, 2, 4}) {
    set_num_threads(threads);
    EXPECT_EQ(bytes_at(0, 0), bytes_at(2000, 2000)) << threads << " threads";
    EXPECT_EQ(bytes_at(2000, 1), bytes_at(2000, 2000)) << threads << " threads";
  }
}

}  // namespace
}  // namespace foveal::verify
