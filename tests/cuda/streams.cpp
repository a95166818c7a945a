// What CUDA routes owe the caller's streams, graphs and memory.
#include <cuda_runtime_api.h>

#include <gmock/gmock.h>

#include <algorithm>
#include <thread>

#include "conformance/suite.hpp"
#include "core/operands.hpp"
#include "core/validate.hpp"
#include "cuda/runtime/runtime.hpp"
#include "dispatch/kept_plans.hpp"
#include "foveal/error.hpp"

namespace foveal::verify {
namespace {

const Context kDefaultContext;

void succeed(cudaError_t status) {
  if (status != cudaSuccess) throw Error(ErrorKind::device, cudaGetErrorString(status));
}

/// A stream that the default stream does not wait for.
struct Stream {
  Stream() { succeed(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking)); }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() { cudaStreamDestroy(handle); }

  cudaStream_t handle = nullptr;
};

/// Capturing fails if the call waits for the device, reads its memory or uses another stream.
class Graph {
 public:
  Graph(const Call& call, const Context& context, int layers = 1)
      : stream_(static_cast<cudaStream_t>(context.stream)) {
    succeed(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    for (int layer = 0; layer < layers; ++layer) EXPECT_NO_THROW(attention(call, context));
    succeed(cudaStreamEndCapture(stream_, &graph_));
    succeed(cudaGraphInstantiateWithFlags(&executable_, graph_, 0));
  }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() {
    cudaGraphExecDestroy(executable_);
    cudaGraphDestroy(graph_);
  }

  void replay() const { succeed(cudaGraphLaunch(executable_, stream_)); }

  [[nodiscard]] int count(cudaGraphNodeType wanted) const {
    size_t size = 0;
    succeed(cudaGraphGetNodes(graph_, nullptr, &size));
    std::vector<cudaGraphNode_t> nodes(size);
    succeed(cudaGraphGetNodes(graph_, nodes.data(), &size));
    return static_cast<int>(std::ranges::count_if(nodes, [&](cudaGraphNode_t node) {
      cudaGraphNodeType type{};
      succeed(cudaGraphNodeGetType(node, &type));
      return type == wanted;
    }));
  }

 private:
  cudaStream_t stream_;
  cudaGraph_t graph_ = nullptr;
  cudaGraphExec_t executable_ = nullptr;
};

/// Gives a placed sample the values of another, whose arrays have the same shapes.
void overwrite(const Sample& sample, const Placement& placed, const Sample& from) {
  for (size_t i = 0; i < sample.memory.blocks().size(); ++i) {
    const Block& block = from.memory.blocks()[i];
    ASSERT_EQ(block.bytes, sample.memory.blocks()[i].bytes);
    std::memcpy(sample.memory.blocks()[i].data(), block.data(), block.bytes);
  }
  for_each_input(sample.call, [&](std::string_view, const Tensor& t) { placed.refresh(t); });
}

class CudaRoutes : public Routes {
 protected:
  void expect_at_most_two_kernels(const Case& c) {
    const Sample sample(c);
    if (!accepts(sample)) return;
    const Stream stream;
    const Context context{.stream = stream.handle};
    const Placement placed(sample.memory, device(), context);
    const Graph graph(forced(placed, sample), context);
    EXPECT_LE(graph.count(cudaGraphNodeTypeKernel), 2) << describe(c);
    graph.replay();
    expect_right(sample, placed.collect(sample.call));
  }
};

TEST_P(CudaRoutes, AThreadsKeptPlanIsTheFreshOne) {
  for (const int keys : {40, 3000, 40, 3000}) {
    const Sample sample({.queries = 2, .keys = keys, .heads = 4, .dtype = DType::bf16});
    if (!accepts(sample)) continue;
    const Placement placed(sample.memory, device());
    for (const Call& call : {placed(sample.call), forced(placed, sample)}) {
      const Problem p = validate(call);
      const Plan kept = kept_plan(call, p, {});
      const Plan fresh = plan(p, call.route, {});
      EXPECT_EQ(kept.route->name, fresh.route->name) << keys;
      EXPECT_EQ(kept.variant, fresh.variant) << keys;
    }
  }
}

TEST_P(CudaRoutes, SideStreamsAtOnce) {
  for (const Case& c : typical_cases()) {
    const Sample sample(c);
    if (!accepts(sample)) continue;
    const std::array<Stream, 2> streams;
    const Placement first(sample.memory, device(), {.stream = streams[0].handle});
    const Placement second(sample.memory, device(), {.stream = streams[1].handle});
    for (int round = 0; round < 8; ++round) {
      attention(forced(first, sample), {.stream = streams[0].handle});
      attention(forced(second, sample), {.stream = streams[1].handle});
    }
    const Results results = first.collect(sample.call);
    expect_right(sample, results);
    EXPECT_TRUE(second.collect(sample.call) == results) << describe(c);
  }
}

TEST_P(CudaRoutes, CallersWorkspaceReplacesAllocation) {
  for (const Case& c : typical_cases()) {
    const Sample sample(c);
    if (!accepts(sample)) continue;
    const Stream stream;
    Context context{.stream = stream.handle};
    const Placement placed(sample.memory, device(), context);
    const Call call = forced(placed, sample);
    const size_t bytes = workspace_bytes(call);
    const Buffer workspace = allocate(backend(), bytes + 1, device(), context);
    context.workspace = {workspace.get() + 1, bytes};
    const Graph graph(call, context);
    EXPECT_EQ(graph.count(cudaGraphNodeTypeMemAlloc), 0) << describe(c);
    graph.replay();
    expect_right(sample, placed.collect(sample.call));
  }
}

TEST_P(CudaRoutes, FailingAllocatorIsSurvived) {
  for (const Case& c : typical_cases()) {
    const Sample sample(c);
    if (!accepts(sample)) continue;
    const Placement placed(sample.memory, device());
    const Call call = forced(placed, sample);
    if (workspace_bytes(call) > 0) {
      const Results untouched = placed.collect(sample.call);
      EXPECT_THROW(attention(call, {.allocate = [](size_t) -> void* { return nullptr; }}), Error);
      EXPECT_TRUE(placed.collect(sample.call) == untouched) << describe(c);
    }
    attention(call);
    expect_right(sample, placed.collect(sample.call));
  }
}

/// Captures at few keys, then replays with other values, lengths and page tables in the same
/// arrays.
TEST_P(CudaRoutes, GraphReplaysWithOtherLengths) {
  const auto lengths = [](Case c, std::vector<int> queries, std::vector<int> keys) {
    c.seed = keys[0];
    if (c.packed_q) c.q_lengths = std::move(queries);
    if (c.cache != Cache::dense) c.k_lengths = std::move(keys);
    return c;
  };
  for (const Cache cache : {Cache::dense, Cache::partial, Cache::paged}) {
    for (const auto& [queries, keys] : {std::pair{1, 2048}, {4, 2048}, {200, 2048}, {4, 32}}) {
      const Case base{.batch = 3,
                      .queries = queries,
                      .keys = keys,
                      .heads = 8,
                      .kv_heads = 2,
                      .d = 128,
                      .packed_q = queries > 1 && cache != Cache::dense,
                      .max_q = true,
                      .cache = cache,
                      .causal = true};
      // The totals of queries and of pages agree, so the arrays have the same shapes.
      const Sample captured(lengths(base, {queries, 1, 1}, {keys / 16, keys, 16}));
      const Sample replayed(lengths(base, {1, 1, queries}, {keys, 1, keys / 16 - 1}));
      if (!accepts(captured)) continue;
      const Stream stream;
      const Context context{.stream = stream.handle};
      const Placement placed(captured.memory, device(), context);
      const Graph graph(forced(placed, captured), context);
      graph.replay();
      expect_right(captured, placed.collect(captured.call));

      overwrite(captured, placed, replayed);
      graph.replay();
      const Results results = placed.collect(captured.call);
      expect_right(replayed, results);
      attention(forced(placed, captured), context);
      EXPECT_TRUE(placed.collect(captured.call) == results) << describe(replayed.spec);
    }
  }
}

TEST_P(CudaRoutes, LayersShareTheirStepsSchedule) {
  constexpr int kLayers = 3;
  for (const int queries : {1, 4, 200}) {
    const Case c{.batch = 3,
                 .queries = queries,
                 .keys = 3000,
                 .heads = 8,
                 .kv_heads = 2,
                 .d = 128,
                 .cache = Cache::paged,
                 .causal = true};
    const Sample sample(c);
    if (!accepts(sample)) continue;
    const Stream stream;
    const Context alone{.stream = stream.handle};
    const Placement placed(sample.memory, device(), alone);
    const Call call = forced(placed, sample);
    const Buffer memory = allocate(backend(), 2 * Step::bytes(c.batch), device(), alone);
    Step step({memory.get(), 2 * Step::bytes(c.batch)});
    const Context shared{.stream = stream.handle, .step = &step};

    // A layer of another kind, and an eager call before the capture, must not be mistaken for it.
    Call windowed = call;
    windowed.window = Window::of(7);
    attention(windowed, shared);
    for (int layer = 0; layer < kLayers; ++layer) attention(call, shared);
    const Results results = placed.collect(sample.call);
    expect_right(sample, results);

    step.reset();
    attention(call, shared);
    const Graph graph(call, shared, kLayers);
    // Short queries may do without the kernel that balances.
    const int saved = Graph(call, alone, kLayers).count(cudaGraphNodeTypeKernel) -
                      graph.count(cudaGraphNodeTypeKernel);
    // Only a step looks for shared prefixes, which an even split of single tokens may follow.
    const bool finds_prefixes = queries == 1 && saved == -1;
    const bool never_balances = route().name == "cuda.sm90.stream";
    EXPECT_TRUE(finds_prefixes || saved == (never_balances ? 0 : kLayers - 1) ||
                (saved == 0 && queries < 200))
        << describe(c);
    attention(windowed, alone);
    graph.replay();
    EXPECT_TRUE(placed.collect(sample.call) == results) << describe(c);

    Step full({});
    attention(windowed, alone);
    attention(call, {.stream = stream.handle, .step = &full});
    EXPECT_TRUE(placed.collect(sample.call) == results) << describe(c);
  }
}

TEST_P(CudaRoutes, LayersShareThePassOverAHeldMask) {
  constexpr int kLayers = 3;
  if (!route().name.ends_with("prefill") || route().name.starts_with("cuda.sm100")) return;
  const Sample sample(
      {.batch = 2, .queries = 300, .keys = 900, .heads = 8, .kv_heads = 2, .mask = "b1qk"});
  const Stream stream;
  const Context alone{.stream = stream.handle};
  const Placement placed(sample.memory, device(), alone);
  const Call call = forced(placed, sample);
  const size_t bytes = Step::bytes(2) + 2 * Step::mask_bytes(*call.mask);
  const Buffer memory = allocate(backend(), bytes, device(), alone);
  Step step({memory.get(), bytes});
  const Context shared{.stream = stream.handle, .step = &step};
  const auto check_layers = [&](int first_key, bool holds) {
    fill(*sample.call.mask,
         [&](const Index& at) { return at[3] >= first_key && at[3] <= first_key + at[2] ? 1 : 0; });
    placed.refresh(*sample.call.mask);
    if (holds) step.hold(*call.mask);
    for (int layer = 0; layer < kLayers; ++layer) attention(call, shared);
    expect_right(sample, placed.collect(sample.call));
  };
  check_layers(0, false);
  check_layers(500, false);
  check_layers(200, true);
  check_layers(550, true);

  step.reset();
  const auto kernels = [&] { return Graph(call, shared, kLayers).count(cudaGraphNodeTypeKernel); };
  const int each_sorts = kernels();
  step.hold(*call.mask);
  EXPECT_EQ(kernels(), each_sorts - (kLayers - 1));
}

/// Sequences grow, shrink, appear and vanish in place, and nobody resets the step.
TEST_P(CudaRoutes, AStaleStepCostsOnlyTime) {
  for (const int queries : {2, 8, 300}) {
    for (const bool is_invariant : {false, true}) {
      for (const DType cache : {DType::f16, DType::fp8}) {
        const auto with_lengths = [&](std::vector<int> q_lengths, std::vector<int> k_lengths) {
          return Sample({.batch = 3,
                         .queries = queries,
                         .keys = 9000,
                         .heads = 8,
                         .kv_heads = 2,
                         .d = 128,
                         .k_dtype = cache,
                         .packed_q = true,
                         .q_lengths = std::move(q_lengths),
                         .max_q = true,
                         .cache = Cache::partial,
                         .k_lengths = std::move(k_lengths),
                         .causal = true,
                         .batch_invariant = is_invariant});
        };
        const Sample first = with_lengths({1, 0, queries}, {5000, 0, 400});
        if (!accepts(first)) continue;
        const Placement placed(first.memory, device());
        const Call call = forced(placed, first);
        const Buffer memory = allocate(backend(), Step::bytes(3), device(), kDefaultContext);
        Step step({memory.get(), Step::bytes(3)});
        attention(call, {.step = &step});
        expect_right(first, placed.collect(first.call));

        for (const Sample& later : {with_lengths({1, 0, queries}, {9000, 7, 8000}),
                                    with_lengths({queries, 1, 0}, {3000, 9000, 0}),
                                    with_lengths({0, queries, 1}, {1, 2500, 10})}) {
          overwrite(first, placed, later);
          attention(call, {.step = &step});
          const Results stale = placed.collect(first.call);
          expect_right(later, stale);
          attention(call);
          EXPECT_TRUE(!is_invariant || placed.collect(first.call) == stale) << describe(later.spec);
        }
      }
    }
  }
}

TEST_P(CudaRoutes, AReplayedGraphReportsFaults) {
  for (const int queries : {1, 8, 100}) {
    const Sample sample(
        {.batch = 2, .queries = queries, .keys = 32, .d = 128, .cache = Cache::paged});
    if (!accepts(sample)) continue;
    const Stream stream;
    const Context context{.stream = stream.handle};
    const Placement placed(sample.memory, device(), context);
    const Graph graph(forced(placed, sample), context);
    graph.replay();
    EXPECT_EQ(reported_fault(), "");
    fill(*sample.call.kv_lengths, [](const Index& at) { return 32 + at[0]; });
    fill(*sample.call.page_table, 0);
    placed.refresh(*sample.call.kv_lengths);
    placed.refresh(*sample.call.page_table);
    graph.replay();
    EXPECT_THAT(reported_fault(), testing::ContainsRegex("kv_lengths .* for sequence 1"));
  }
}

/// A framework takes the thread's context for its current device.
TEST_P(CudaRoutes, AThreadWithoutAContextIsLeftWithoutOne) {
  for (const Case& c : typical_cases()) {
    const Sample sample(c);
    if (!accepts(sample)) continue;
    const Placement placed(sample.memory, device());
    CUcontext left = nullptr;
    std::thread([&] {
      attention(forced(placed, sample));
      using cuda::driver_symbol;
      FOVEAL_DRIVER(cuCtxGetCurrent)(&left);
    }).join();
    EXPECT_EQ(left, nullptr) << describe(c);
    expect_right(sample, placed.collect(sample.call));
  }
}

TEST_P(CudaRoutes, ADeviceWithoutMemoryPoolsIsServed) {
  bool& has_pools = const_cast<cuda::Gpu&>(cuda::gpu(device())).has_memory_pools;
  const bool had_pools = std::exchange(has_pools, false);
  for (const Case& c : typical_cases()) {
    const Sample sample(c);
    if (!accepts(sample)) continue;
    const Placement placed(sample.memory, device());
    EXPECT_NO_THROW(attention(forced(placed, sample)));
    expect_right(sample, placed.collect(sample.call));
  }
  has_pools = had_pools;
}

TEST_P(CudaRoutes, ASmallRaggedBatchTakesAtMostTwoKernels) {
  for (const bool is_packed : {false, true}) {
    Case c{.batch = 3,
           .queries = 1,
           .keys = 2000,
           .heads = 8,
           .kv_heads = 2,
           .d = 128,
           .packed_q = is_packed,
           .max_q = true,
           .cache = Cache::paged,
           .k_lengths = {2000, 700, 0}};
    if (is_packed) c.q_lengths = {1, 0, 1};
    expect_at_most_two_kernels(c);
  }
}

TEST_P(CudaRoutes, ListedKeysTakeAtMostTwoKernels) {
  if (!route().serves.has(Feature::extra)) GTEST_SKIP() << "it takes no second segment";
  for (const bool is_packed : {false, true}) {
    const Case c{.batch = 5,
                 .queries = 2,
                 .keys = 900,
                 .heads = 16,
                 .kv_heads = 1,
                 .d = 512,
                 .dtype = DType::bf16,
                 .packed_q = is_packed,
                 .cache = Cache::paged,
                 .indices = 512,
                 .extra = 128,
                 .sinks = true};
    expect_at_most_two_kernels(c);
  }
}

INSTANTIATE_TEST_SUITE_P(Conformance, CudaRoutes,
                         testing::ValuesIn(every_route_on(DeviceKind::cuda)), target_name);

}  // namespace
}  // namespace foveal::verify
