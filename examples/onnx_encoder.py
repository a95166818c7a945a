"""Runs a sentence encoder in ONNX Runtime with that runtime's attention and with Foveal's.

python examples/onnx_encoder.py [--threads N]
"""

import argparse
import statistics
import time
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

import foveal.onnx

MODEL = "Xenova/all-MiniLM-L6-v2"
VOCABULARY = 30522
BATCHES = {
    "1 x 4": [4],
    "1 x 32": [32],
    "1 x 128": [128],
    "1 x 512": [512],
    "32 x 16": [16] * 32,
    "4 x 256, padded": [256, 190, 130, 60],
}
LEAST_ROUNDS = 15
# Attention is a small part of a short batch, so its effect only shows over many rounds.
LEAST_SECONDS = 1.0


def open_sessions(path: str, prepared: foveal.onnx.Preparation, threads: int) -> list[Any]:
    """The model as published, the prepared one without Foveal, and that with Foveal."""
    sessions = []
    content = prepared.model.SerializeToString()
    for model, with_foveal in (path, False), (content, False), (content, True):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # One session's idle threads would take the cores of the other.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if with_foveal:
            options.register_custom_ops_library(foveal.onnx.library_path(prepared.model))
        sessions.append(
            onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        )
    return sessions


def random_batch(lengths: list[int]) -> dict[str, NDArray[np.int64]]:
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=mask.shape) * mask
    return {
        "input_ids": tokens,
        "attention_mask": mask.astype(np.int64),
        "token_type_ids": np.zeros_like(tokens),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=0, help="the default is every core")
    threads = parser.parse_args().threads
    # One thread's own time does not count what else the machine is doing.
    clock = time.thread_time if threads == 1 else time.perf_counter
    path = hf_hub_download(MODEL, "onnx/model.onnx")
    prepared = foveal.onnx.prepare(path)
    print(prepared)
    sessions = open_sessions(path, prepared, threads)
    columns = "published", "prepared", "with Foveal", "speed-up", "difference"
    print(f"{'tokens':16}", *(f"{column:>12}" for column in columns))
    for name, lengths in BATCHES.items():
        batch = random_batch(lengths)
        theirs, _, ours = (session.run(None, batch)[0] for session in sessions)
        seconds: list[list[float]] = [[] for _ in sessions]
        while len(seconds[0]) < LEAST_ROUNDS or sum(seconds[0]) < LEAST_SECONDS:
            for session, times in zip(sessions, seconds, strict=True):
                start = clock()
                session.run(None, batch)
                times.append(clock() - start)
        times = [1e3 * statistics.median(times) for times in seconds]
        compared = f"{times[0] / times[-1]:12.2f} {np.abs(ours - theirs).max():12.1e}"
        print(f"{name:16}", *(f"{each:9.2f} ms" for each in times), compared)


if __name__ == "__main__":
    main()
