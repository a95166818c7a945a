"""The rig for an NVIDIA GPU. PyTorch supplies its arrays, graphs and events."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from foveal import Quantized
from foveal.bench.dtypes import DTYPES
from foveal.bench.operands import map_arrays
from foveal.bench.rig import Array
from foveal.bench.timing import REST_SECONDS, Call, Timer, repeats_in_burst

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


class TorchArrays:
    def __init__(self, device: str) -> None:
        self._device = device

    def normal(self, shape: Sequence[int], dtype: str, seed: int) -> Array:
        generator = torch.Generator(self._device).manual_seed(seed)
        return torch.randn(
            tuple(shape), generator=generator, dtype=_DTYPES[dtype], device=self._device
        )

    def upload(self, array: NDArray[Any]) -> Array:
        if array.dtype == DTYPES["bf16"]:
            return self.upload(array.view("int16")).view(torch.bfloat16)
        return torch.from_numpy(array).to(self._device)

    def download(self, array: Array) -> NDArray[Any]:
        if array.dtype == torch.bfloat16:  # PyTorch does not know NumPy's.
            return self.download(array.view(torch.int16)).view(DTYPES["bf16"])
        if array.dtype == torch.float8_e4m3fn:
            array = array.view(torch.uint8)
        host: NDArray[Any] = array.contiguous().cpu().numpy()
        return host

    def copy(self, array: Array) -> Array:
        return array.clone()

    def heads_first(self, pages: Array) -> Array:
        return pages.transpose(1, 2).contiguous().transpose(1, 2)


class GraphTimer:
    """Replays calls from a CUDA graph, so that Python's cost is no part of their time."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = calls  # They own the inputs and the plans that the graph reads.
        calls[0]()  # Loading and planning cannot be captured.
        torch.cuda.synchronize()
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin()
        try:
            # Outputs that stay alive have their own memory, as the inputs do.
            self._outputs = [call() for call in calls]
        finally:
            self._graph.capture_end()
        # Work that escaped the graph would be neither timed nor replayed: it leaves this NaN.
        self.output = self._outputs[-1]
        torch.cuda.synchronize()
        if isinstance(self.output, Quantized):
            self.output.scales.view(torch.uint8).fill_(0xFF)  # type: ignore[union-attr]
        else:
            map_arrays(lambda x: x.fill_(float("nan")), self.output)
        self._graph.replay()
        self._replays = repeats_in_burst(self._time(1))

    def rest(self) -> None:
        time.sleep(REST_SECONDS)

    def burst(self) -> float:
        return self._time(self._replays) / (self._replays * len(self._outputs))

    def _time(self, replays: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(replays):
            self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3


class CudaRig(TorchArrays):
    backend = "cuda"

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise ValueError(f"a GPU benchmark needs PyTorch with CUDA, found {torch.__version__}")
        super().__init__("cuda")
        self._properties = torch.cuda.get_device_properties(torch.cuda.current_device())
        self.device_name = str(self._properties.name)
        self.memory_bytes = int(self._properties.total_memory)
        # A graph cannot be captured on the default stream, so everything runs on another.
        torch.cuda.set_stream(torch.cuda.Stream())

    def settings(self) -> dict[str, str]:
        gpu = self._properties
        return {
            "gpu": f"sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} multiprocessors, "
            f"{self.memory_bytes / 2**30:.0f} GiB",
            "cuda": f"{torch.version.cuda} with cuDNN {torch.backends.cudnn.version()} in PyTorch",
        }

    def timer(self, calls: Sequence[Call]) -> Timer:
        return GraphTimer(calls)

    def wait(self) -> None:
        torch.cuda.synchronize()

    def release(self) -> None:
        self.wait()
        torch.cuda.empty_cache()

    def peak_bytes(self, call: Call) -> int:
        def held_outside_torch() -> int:
            free, total = torch.cuda.mem_get_info()
            return int(total - free - torch.cuda.memory_reserved())

        self.wait()
        torch.cuda.reset_peak_memory_stats()
        inside, outside = torch.cuda.memory_allocated(), held_outside_torch()
        call()
        # Read before waiting, which lets a stream-ordered pool give its memory back.
        outside = max(held_outside_torch() - outside, 0)
        self.wait()
        return int(torch.cuda.max_memory_allocated() - inside + outside)
