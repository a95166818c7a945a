"""The other attention implementations. Each is imported only when it is asked to run."""

import importlib
import importlib.metadata
import importlib.util
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from foveal.bench.contender import Entry
from foveal.bench.operands import Operands
from foveal.bench.workload import Workload


@dataclass(frozen=True)
class Peer:
    name: str
    backend: str
    #: The module of this package whose `enter` prepares the peer, and its arguments.
    adapter: str
    arguments: dict[str, Any] = field(default_factory=dict)
    needs: tuple[str, ...] = ("torch",)
    #: It compiles for each row, so it runs only on request.
    compiles: bool = False
    #: The quantized caches that it reads.
    caches: tuple[str, ...] = ()
    #: The environment variable that names its shared library.
    library_variable: str | None = None
    #: The distribution that it needs, where several install the same module.
    build: str | None = None
    #: It takes the rows with a backward pass.
    trains: bool = False

    def missing(self) -> list[str]:
        """What has to be installed or set before it can run."""
        if self.library_variable and not os.environ.get(self.library_variable):
            return [f"the path of its library in {self.library_variable}"]
        if self.build and not any(importlib.metadata.distributions(name=self.build)):
            return [self.build]
        return [name for name in self.needs if importlib.util.find_spec(name) is None]

    def enter(self, w: Workload, sets: Sequence[Operands]) -> Entry:
        adapter = importlib.import_module(f"{__name__}.{self.adapter}")
        entry: Entry = adapter.enter(w, sets, **self.arguments)
        return entry


def _sdpa(name: str, backend: str, kernel: str | None) -> list[Peer]:
    peer = partial(Peer, backend=backend, adapter="sdpa")
    return [
        peer(name, arguments={"kernel": kernel, "fold": False}, trains=True),
        peer(f"{name}-fold", arguments={"kernel": kernel, "fold": True}),
    ]


def _flashinfer(name: str, **arguments: Any) -> Peer:
    return Peer(name, "cuda", "flashinfer", arguments, ("torch", "flashinfer"), caches=("fp8",))


PEERS = [
    *_sdpa("torch", "cpu", None),
    Peer("ort", "cpu", "ort", needs=("onnxruntime", "onnx")),
    Peer("ggml", "cpu", "ggml", needs=(), caches=("q8_0", "q4_0"), library_variable="FOVEAL_GGML"),
    *_sdpa("cudnn", "cuda", "CUDNN_ATTENTION"),
    *_sdpa("fa2", "cuda", "FLASH_ATTENTION"),
    *_sdpa("efficient", "cuda", "EFFICIENT_ATTENTION"),
    Peer("gemms", "cuda", "gemms"),
    Peer("flex", "cuda", "flex", needs=("torch", "triton"), compiles=True, trains=True),
    Peer("ort-webgpu", "webgpu", "ort_webgpu", needs=("onnx",), build="onnxruntime-webgpu"),
    Peer("fa3", "cuda", "fa3", needs=("flash_attn_interface",), trains=True),
    _flashinfer("flashinfer", kernels="fa2"),
    _flashinfer("flashinfer-sm90", kernels="fa3"),
    _flashinfer("flashinfer-cascade", kernels="fa2", cascade=True),
]


def peer_named(name: str) -> Peer:
    return next(peer for peer in PEERS if peer.name == name)


def choose(backend: str, names: Sequence[str] | None) -> list[Peer]:
    """The named peers. `all` is every installed one, and no names those that do not compile."""
    known = {peer.name: peer for peer in PEERS if peer.backend == backend}
    installed = [peer for peer in known.values() if not peer.missing()]
    if names is None:
        return [peer for peer in installed if not peer.compiles]
    if list(names) in (["all"], ["none"]):
        return installed if names[0] == "all" else []
    for name in names:
        if name not in known:
            expected = f"all, none or some of {', '.join(known)}"
            raise ValueError(f"{name!r} is not a peer on {backend}, expected {expected}")
        if missing := known[name].missing():
            raise ValueError(f"the peer {name} is not installed: it needs {' and '.join(missing)}")
    return [known[name] for name in dict.fromkeys(names)]
