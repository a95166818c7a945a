"""Checking a route and recording its pass."""

import pytest

import foveal


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "cache é"
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(folder))
    return folder


def test_a_check_passes_and_records_nothing(cache):
    checkup = foveal.check_route("cpu.decode")
    assert (checkup.device, checkup.failures, checkup.passed) == ("cpu", (), True)
    assert checkup.cases >= 100
    assert 0 < checkup.error <= 1
    assert not cache.exists()


def test_a_pass_is_stored_and_withdrawn(cache):
    assert foveal.cache_dir() == cache
    foveal.record_check("cpu.decode", "cpu", passed=True)
    assert foveal.has_passed("cpu.decode")
    assert not foveal.has_passed("cpu.prefill")
    foveal.record_check("cpu.decode", passed=False)
    assert not foveal.has_passed("cpu.decode")


def test_an_unusable_folder_is_named(cache):
    cache.write_text("a file")
    with pytest.raises(NotADirectoryError, match="cache é"):
        foveal.record_check("cpu.decode", passed=True)
    assert cache.read_text() == "a file"


@pytest.mark.parametrize(
    ("route", "device", "error", "message"),
    [
        ("cpu.nothing", None, ValueError, "route is 'cpu.nothing'"),
        ("cpu.decode", "cuda:0", ValueError, "expected a cpu device"),
        ("cpu.decode", "cpu:x", ValueError, "expected a cpu device"),
        ("cpu.decode", "cpu:3", foveal.UnsupportedError, "no device 3"),
    ],
)
def test_wrong_names_are_refused(route, device, error, message):
    with pytest.raises(error, match=message):
        foveal.check_route(route, device)
