"""sweep.py on a share of the model types of transformers, or on all with FOVEAL_TEST_FULL=1."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import shrink

IS_FULL = os.environ.get("FOVEAL_TEST_FULL") == "1"
ALWAYS = ["plain", "eager"]
PADDED = [*ALWAYS, "right padding"]
TEXT = [*PADDED, "left padding"]
PACKED = [*TEXT, "position_ids", "cu_seq_lens"]
# One type for each way of using attention, with the cases that have to run on it.
SERVED = {
    **dict.fromkeys(["llama", "gpt2", "opt", "gpt_oss", "doge"], (*PACKED, "generation")),
    **dict.fromkeys(["llava", "qwen2_vl"], (*PACKED, "generation", "image")),
    **dict.fromkeys(["t5", "bart", "jamba"], (*TEXT, "generation")),
    **dict.fromkeys(["bert", "modernbert", "gemma3", "mllama"], PACKED),
    **dict.fromkeys(["whisper", "wav2vec2", "parakeet_encoder"], PADDED),
    **dict.fromkeys(["vit", "clip", "detr"], ALWAYS),
    "nemotron_asr_streaming_encoder": ["plain", "right padding"],
}


@pytest.fixture(scope="module")
def results():
    """A process of its own can fork safely, whatever threads and devices this one has used."""
    every = list(shrink.model_classes())
    types = every if IS_FULL else sorted({*SERVED, *every[::40]})
    command = [sys.executable, Path(__file__).with_name("sweep.py"), *types]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    found = [json.loads(line) for line in lines.splitlines() if line.startswith('{"type"')]
    assert [result["type"] for result in found] == types
    return {result["type"]: result for result in found}


def test_no_model_is_wrong(results):
    counts = Counter(result["outcome"] for result in results.values())
    print(dict(counts))
    assert [result for result in results.values() if result["outcome"] == "wrong"] == []
    assert counts["equal"] > len(results) / 2


@pytest.mark.parametrize("name", SERVED)
def test_a_model_is_served(results, name):
    cases = results[name].get("cases", {})
    assert [case for case in SERVED[name] if cases.get(case) != "equal"] == [], results[name]
