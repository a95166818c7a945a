// Entries as version 1 of the format stored them. These texts never change.
#include "core/fail.hpp"
#include "core/support.hpp"
#include "core/validate.hpp"
#include "platform/files.hpp"
#include "tuning/memo.hpp"
#include "tuning/store.hpp"
#include "tuning/winners.hpp"

namespace foveal::verify {
namespace {

using tuning::Section;

class TuningFormat : public WithCacheDir {
 protected:
  void TearDown() override {
    clear_tuning();
    WithCacheDir::TearDown();
  }
};

struct Entry {
  Section section;
  std::string path;
  std::string key;
  std::string winner;
  std::string check;
};

TEST_F(TuningFormat, VersionOneIsReadAndWrittenByteForByte) {
  const std::string device = "cuda NVIDIA H100 80GB HBM3; Foveal 0.1.0; driver 13000; ";
  for (const Entry& entry :
       {Entry{Section::routes, "tuning/routes/c3bf8b3d014dbe0a",
              device + "any route; q=bf16 keys=512", "cuda.sm90.decode 0 4", "f6b58692d8631e05"},
        Entry{Section::gemms, "tuning/gemms/350388afd09a65c1",
              device + "cuBLASLt 130000; score GEMM", "00c0ffee00c0ffee", "7dcbabf5d4355cf0"}}) {
    const std::string text = "foveal tuning 1\nkey " + entry.key + "\nwinner " + entry.winner +
                             "\ncheck " + entry.check + "\n";
    write_atomically(folder_ / entry.path, text);
    EXPECT_EQ(tuning::load_entry(entry.section, entry.key), entry.winner);
    clear_tuning();
    ASSERT_TRUE(tuning::save_entry(entry.section, entry.key, entry.winner));
    EXPECT_EQ(read_start(folder_ / entry.path, 4096), text);
  }
}

TEST_F(TuningFormat, ACallFindsItsVersionOneEntry) {
  const std::string key = fmt::format(
      "cpu {}; Foveal 0.1.0; any route; q=f16 k=f16 v=f16 out=f16 batch=1 queries=64 keys=512 "
      "heads=4 kv_heads=2 d=64 dv=64 after=1 threads={}",
      backend_for(DeviceKind::cpu).device_names().at(0), num_threads());
  tuning::save_entry(Section::routes, key, "cpu.decode 0 3");
  ++tuning::generation;
  const Sample sample({.queries = 40, .keys = 300, .heads = 4, .kv_heads = 2, .causal = true});
  const Problem p = validate(sample.call);
  const tuning::Winner winner =
      tuning::stored_winner(backend_for(DeviceKind::cpu).routes(), p, "", {});
  ASSERT_NE(winner.route, nullptr) << tuning::describe_bucket(p, {});
  EXPECT_EQ(winner.route->name, "cpu.decode");
  EXPECT_EQ(winner.variant, (Variant{0, 3}));
}

TEST_F(TuningFormat, FeaturesKeepTheirWordsAndOrderInAKey) {
  const auto features_in_key = [](Case c) {
    c.queries = c.keys = 8;
    const std::string key = tuning::describe_bucket(validate(Sample(c).call), {});
    const size_t first = key.find(" dv=64") + 6;
    return key.substr(first, key.find(" threads=") - first);
  };
  EXPECT_EQ(features_in_key({.cache = Cache::paged,
                             .page = 4,
                             .window = Window{5, 0},
                             .q_start = 3,
                             .ranges = Ranges::random,
                             .mask = "k",
                             .bias = "qk",
                             .qkv_bias = "k",
                             .softcap = 30,
                             .alibi = true,
                             .sinks = true}),
            " page=4 ragged=1 before=8 after=1 q_start=4 key_ranges=1 mask=17 bias=25 softcap=1 "
            "alibi=1 qkv_bias=1");
  EXPECT_EQ(features_in_key({.k_dtype = DType::fp8, .indices = 5, .extra = 3, .rotary = 6}),
            " indices=8 extra=4 out_rotary=6");
}

}  // namespace
}  // namespace foveal::verify
