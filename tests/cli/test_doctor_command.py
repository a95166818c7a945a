"""`foveal doctor` and `foveal devices`."""

import json
import os
import signal
from pathlib import Path

import pytest

import foveal
from foveal.cli import doctor

ROUTE = "cpu.decode"


def passes(_, route, device):
    return foveal.Checkup(route, device, cases=3, error=0.5, failures=(), passed=True)


def is_wrong(_, route, device):
    return foveal.Checkup(route, device, 3, float("inf"), ("seed=7: row 2 is NaN",), False)


def crashes(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(*_):
    signal.pause()


def test_a_sound_route_passes_and_is_recorded(cli):
    def listed():
        routes = json.loads(cli("devices", "--json").out)["routes"]
        return next(route for route in routes if route["name"] == ROUTE)

    assert listed()["passed_on"] == []
    outcome = cli("doctor", ROUTE, "--json")
    assert outcome.status == 0
    report = json.loads(outcome.out)
    (finding,) = report["routes"]
    assert (finding["route"], finding["device"], finding["status"]) == (ROUTE, "cpu", "passed")
    assert finding["cases"] > 0
    assert foveal.__version__ in report["machine"]["software"]
    assert listed()["passed_on"] == ["cpu"]


@pytest.mark.parametrize(
    ("check", "limit", "cause"),
    [(is_wrong, 60, "row 2 is NaN"), (crashes, 60, "signal 9"), (hangs, 1, "within 1 s")],
)
def test_a_failure_is_reported_and_withdraws_the_pass(cli, monkeypatch, check, limit, cause):
    foveal.record_check(ROUTE, "cpu", passed=True)
    monkeypatch.setattr(doctor, "_check", check)
    outcome = cli("doctor", ROUTE, "--time-limit", limit)
    assert outcome.status == 1
    assert cause in outcome.out
    assert not foveal.has_passed(ROUTE, "cpu")


def test_a_route_with_no_device_is_skipped_and_never_passed(cli, monkeypatch):
    absent = foveal.RouteInfo("metal.prefill", "", "compiled")
    monkeypatch.setattr(foveal, "routes", lambda: [absent])
    outcome = cli("doctor", "metal")
    assert outcome.status == 1
    assert "1 skipped." in outcome.out
    assert "passed" not in outcome.out


def test_a_cache_that_cannot_be_written_does_not_lose_the_report(cli, monkeypatch):
    Path("cache").write_text("a file")
    monkeypatch.setattr(doctor, "_check", passes)
    assert "1 passed. The results could not be recorded" in cli("doctor", ROUTE).out


def test_an_unknown_route_is_refused(cli):
    cli("doctor", "cp").assert_refused("'cp'", ROUTE)


def test_devices_lists_every_route(cli):
    outcome = cli("devices")
    assert outcome.status == 0
    assert foveal.devices()[0].name in outcome.out
    for route in foveal.routes():
        assert f"\n{route.name} " in outcome.out
