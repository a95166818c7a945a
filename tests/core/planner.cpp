#include "core/support.hpp"
#include "dispatch/doctor_records.hpp"

namespace foveal::verify {
namespace {

using enum Evidence;

/// Of a route, the planner's choice reads only these parts.
template <int Microseconds>
Route offer(std::string_view name, Evidence evidence) {
  Route route{};
  route.name = name;
  route.evidence = evidence;
  route.unavailable = [](Device) { return Refusal(); };
  route.bid = [](const Problem&, const Context&) { return Bid{.seconds = Microseconds * 1e-6}; };
  return route;
}

Explanation choose(const std::vector<Route>& routes, std::string_view forced = "") {
  return Planner(routes, Problem{}, forced, {}).explain();
}

class Planning : public WithCacheDir {};

TEST_F(Planning, TakesTheCheapestAndSaysWhyOthersLostOrDeclined) {
  std::vector routes{offer<30>("slow", hardware), offer<1>("picky", hardware),
                     offer<20>("fast", hardware), offer<1>("absent", hardware)};
  routes[1].bid = [](const Problem&, const Context&) { return Bid{"needs d = 64"}; };
  routes[3].unavailable = [](Device) { return Refusal("needs another chip"); };
  const Explanation explanation = choose(routes);
  EXPECT_EQ(explanation.route, "fast");
  using testing::FieldsAre;
  EXPECT_THAT(
      explanation.verdicts,
      testing::ElementsAre(FieldsAre("slow", hardware, true, "estimated at 30 us, against 20 us"),
                           FieldsAre("picky", hardware, false, "needs d = 64"),
                           FieldsAre("fast", hardware, true, ""),
                           FieldsAre("absent", hardware, false, "needs another chip")));
  EXPECT_EQ(choose(routes, "slow").route, "slow");
  EXPECT_EQ(choose(routes, "picky").route, "");
}

TEST_F(Planning, KeepsFromARouteTheFeaturesThatItDoesNotDeclare) {
  std::vector routes{offer<1>("old", hardware), offer<2>("new", hardware)};
  routes[0].serves = {Feature::softcap};
  routes[1].serves = {Feature::softcap, Feature::alibi, Feature::sinks};
  Problem p;
  p.softcap = 30;
  EXPECT_EQ(Planner(routes, p, "", {}).explain().route, "old");
  p.alibi.present = p.sinks.present = true;
  const Explanation explanation = Planner(routes, p, "", {}).explain();
  EXPECT_EQ(explanation.route, "new");
  EXPECT_EQ(explanation.verdicts[0].reason, "it does not serve alibi or sinks");
}

TEST_F(Planning, BetterEvidenceBeatsSpeed) {
  const Route unrun = offer<1>("unrun", compiled);
  const Route modelled = offer<2>("modelled", emulated);
  const Route proven = offer<3>("proven", hardware);
  EXPECT_EQ(choose({unrun, modelled, proven}).route, "proven");
  EXPECT_EQ(choose({unrun, modelled}).route, "modelled");
  EXPECT_EQ(choose({unrun}).route, "unrun");
  EXPECT_EQ(choose({unrun, proven}, "unrun").route, "unrun");
  EXPECT_THAT(choose({unrun, proven}).verdicts[0].reason, HasSubstr("foveal doctor"));
}

TEST_F(Planning, APassLetsARouteCompeteUntilItIsWithdrawn) {
  const std::vector routes{offer<1>("new", compiled), offer<2>("old", hardware)};
  EXPECT_EQ(choose(routes).route, "old");
  store_record(routes[0], {}, true);
  EXPECT_EQ(choose(routes).route, "new");
  store_record(routes[0], {}, false);
  EXPECT_EQ(choose(routes).route, "old");
}

TEST_F(Planning, HonoursAPassFromAnotherProcess) {
  const std::vector routes{offer<1>("checked", compiled), offer<2>("old", hardware)};
  ASSERT_TRUE(Child([&] { return store_record(routes[0], {}, true), true; }).succeeds());
  EXPECT_EQ(choose(routes).route, "checked");
}

TEST_F(Planning, AForcedRouteThatDeclinesGivesItsReason) {
  Sample sample({.batch_invariant = true});
  sample.call.route = "cpu.decode";
  const Explanation explanation = explain(sample.call);
  EXPECT_EQ(explanation.route, "");
  const std::string message = error_from([&] { attention(sample.call); }, ErrorKind::unsupported);
  EXPECT_THAT(message, HasSubstr("cpu.decode: it does not serve batch_invariant"));
}

TEST_F(Planning, NeverFallsBackToAnotherDevice) {
  Sample sample({});
  sample.call.backend = "metal";
  EXPECT_THAT(error_from([&] { attention(sample.call); }, ErrorKind::unsupported),
              HasSubstr("metal"));
}

TEST_F(Planning, ExplainsWithoutAnOutputAndCoversEveryRouteOfTheDevice) {
  Sample sample({.queries = 300, .keys = 300});
  sample.call.out = sample.call.lse = std::nullopt;
  const Explanation explanation = explain(sample.call);
  EXPECT_THAT(explanation.verdicts,
              testing::Contains(testing::FieldsAre(explanation.route, testing::_, true, "")));
  EXPECT_EQ(std::ssize(explanation.verdicts),
            std::ranges::count(backend_for(DeviceKind::cpu).routes(), Operation::attention,
                               &Route::operation));
}

TEST(RouteList, NamesAreDistinctAndStartWithTheBackEnd) {
  for (const Backend* backend : backends()) {
    for (const Route& route : backend->routes()) {
      EXPECT_TRUE(route.name.starts_with(std::string(name(backend->kind())) + ".")) << route.name;
      EXPECT_EQ(find_route(route.name).second, &route) << route.name;
    }
  }
}

}  // namespace
}  // namespace foveal::verify
