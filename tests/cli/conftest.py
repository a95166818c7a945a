from dataclasses import dataclass

import pytest

from foveal.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def assert_refused(self, *causes):
        assert self.status == 2
        assert self.err.count("\n") == 1
        for cause in causes:
            assert cause in self.err


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, with a cache of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(tmp_path / "cache"))

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return run
