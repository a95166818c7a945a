"""Small models of several architectures on random weights, beside their eager attention."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from model_support import (
    CACHE,
    assert_no_square,
    assert_rows_match,
    both_ways,
    greedy,
    recorded_calls,
)
from tiny_models import COMMON, IS_OLDEST, MODELS, TOKENS, batch, tiny
from torch_support import on_each_device

from foveal.transformers._rules import COMPILER_READS_CLOSURES

with_each_model = pytest.mark.parametrize("name", MODELS)


def skip_if_padding_chooses_keys(name, run):
    if IS_OLDEST and name == "minimax_m3_vl_text":
        with pytest.raises(NotImplementedError, match="lets padding choose"):
            run()
        pytest.skip("this version of the model is refused under left padding")


def check_masks(name, calls):
    # Their indexers choose keys for each query, and hand them over as a square.
    if name not in ("deepseek_v32", "deepseek_v4"):
        assert_no_square(calls)


@on_each_device
@with_each_model
@pytest.mark.parametrize("padding", ["none", "left", "right"])
def test_padded_prompts(device, name, padding):
    model, inputs = tiny(name, device), batch(padding, device)
    is_real = inputs["attention_mask"].bool()
    if padding == "left":
        skip_if_padding_chooses_keys(name, lambda: model(**inputs))
    ours, eager, calls = both_ways(model, lambda: model(**inputs).logits[is_real])
    assert_rows_match(ours, eager)
    check_masks(name, calls)


@on_each_device
@with_each_model
@pytest.mark.parametrize("cache", [None, "static"])
def test_generation(device, name, cache):
    model, inputs = tiny(name, device), batch("left", device)
    if cache and IS_OLDEST and name in ("deepseek_v4", "llama4_text"):
        pytest.skip("this version of the model has no static cache")
    skip_if_padding_chooses_keys(name, lambda: greedy(model, 8, **inputs))
    options = {"cache_implementation": cache, "disable_compile": True}
    ours, eager, calls = both_ways(model, lambda: greedy(model, 8, **inputs, **options))
    assert_rows_match(ours, eager)
    check_masks(name, calls)


@on_each_device
def test_a_prompt_in_pieces_with_padding_between_them(device):
    model, inputs = tiny("gemma2", device), batch("right", device)
    is_real = torch.cat([inputs["attention_mask"], torch.ones_like(inputs["input_ids"])], 1)

    def run():
        kept = {CACHE: transformers.DynamicCache(config=model.config)}
        model(**inputs, **kept)
        return model(inputs["input_ids"], attention_mask=is_real, **kept).logits

    ours, eager, calls = both_ways(model, run)
    assert_rows_match(ours, eager)
    assert_no_square(calls)


def test_a_decoder_made_bidirectional():
    model, tokens = tiny("stablelm", "cpu"), batch("none", "cpu")["input_ids"]
    ours, eager, calls = both_ways(model, lambda: model(tokens).logits)
    assert_rows_match(ours, eager)
    assert_no_square(calls)


@torch.no_grad()
def test_a_model_is_exported():
    model, inputs = tiny("llama", "cpu"), batch("left", "cpu") | {"use_cache": False}
    model.set_attn_implementation("foveal")
    program = torch.export.export(model, (), inputs | batch("right", "cpu"), strict=False)
    assert "foveal.attention" in program.graph_module.code
    is_real = inputs["attention_mask"].bool()
    assert_rows_match(program.module()(**inputs).logits[is_real], model(**inputs).logits[is_real])


def test_a_model_runs_on_the_meta_device():
    inputs = batch("left", "meta") | {"position_ids": torch.arange(TOKENS, device="meta")[None]}
    assert tiny("llama", "meta")(**inputs).logits.shape[:2] == (3, TOKENS)


@torch.no_grad()
@pytest.mark.filterwarnings("ignore")
def test_a_model_is_exported_to_onnx():
    pytest.importorskip("onnxscript")
    model, inputs = tiny("llama", "cpu"), batch("left", "cpu")
    model.config.use_cache = False
    options = {"kwargs": batch("right", "cpu"), "opset_version": 23, "verbose": False}
    (logits,) = torch.onnx.export(model, **options)(**inputs)
    is_real = inputs["attention_mask"].bool()
    assert_rows_match(logits[is_real], model(**inputs).logits[is_real])


@on_each_device
def test_image_spans(device):
    model, inputs = tiny("gemma4_text", device), batch("left", device)
    spans = torch.full((3, TOKENS), -1, device=device)
    spans[0, 2:12], spans[0, 12:15], spans[1, 14:] = 0, 1, 0

    def run():
        masks = transformers.models.gemma4.modeling_gemma4.create_masks_for_vision_model(
            model.config, torch.empty(3, TOKENS, 0, device=device), inputs["attention_mask"],
            None, None, spans,
        )  # fmt: skip
        logits = model(inputs["input_ids"], attention_mask=masks).logits
        return logits[inputs["attention_mask"].bool()]

    ours, eager, calls = both_ways(model, run)
    assert_rows_match(ours, eager)
    assert_no_square(calls)


@on_each_device
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "phimoe"])
@torch.no_grad()
def test_continuous_batching(device, name):
    model = tiny(name, device)
    rows = batch("none", device)["input_ids"].tolist()
    prompts = [row[:n] for row, n in zip(rows, [TOKENS, 2, 13], strict=True)]
    settings = transformers.GenerationConfig(max_new_tokens=8, do_sample=False, eos_token_id=-1)
    model.set_attn_implementation("eager")
    alone = [
        model.generate(torch.tensor([prompt], device=device), settings)[0, -8:].tolist()
        for prompt in prompts
    ]
    model.set_attn_implementation("foveal")
    has_experts = name in ("gpt_oss", "phimoe")
    # Fewer tokens a step than a prompt has, so that prompts and single tokens share steps.
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=16, max_batch_tokens=16, use_cuda_graph=device == "cuda" and not has_experts
    )
    with recorded_calls() as calls:
        results = model.generate_batch(prompts, settings, batching, progress_bar=False)
    # Transformers has block tables only for models without a window.
    assert any("page_table" in options for options in calls) == (name == "llama" and not IS_OLDEST)
    assert [result.generated_tokens for result in results.values()] == alone
    assert any("q_offsets" in options for options in calls)
    assert_no_square(calls)


def test_continuous_batching_refuses_a_model_that_needs_masks():
    model = tiny("llama4_text", "cpu")
    model.set_attn_implementation("foveal")
    with pytest.raises(NotImplementedError, match="Llama4ForCausalLM needs masks"):
        model.init_continuous_batching()


@on_each_device
@pytest.mark.parametrize("use_cache", [True, False])
@torch.no_grad()
def test_a_whole_model_compiles(device, use_cache):
    model = tiny("gemma2", device)
    inputs = (
        batch("left", device) if use_cache else {"input_ids": batch("none", device)["input_ids"]}
    )
    model.set_attn_implementation("foveal")
    torch.compiler.reset()
    traced = torch.compile(model, fullgraph=True, backend="aot_eager")
    with recorded_calls() as calls:
        ours = traced(**inputs, use_cache=use_cache).logits
    assert_rows_match(ours[0], model(**inputs, use_cache=use_cache).logits[0])
    if COMPILER_READS_CLOSURES:
        assert_no_square(calls)


@on_each_device
def test_generation_compiles_its_step_once(device):
    model, inputs = tiny("llama", device), batch("left", device)
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    uses_inductor = device == "cuda"
    how = {} if uses_inductor else {"backend": count, "mode": None}
    settings = transformers.CompileConfig(fullgraph=True, **how)
    settings._compile_all_devices = True

    def run():
        is_eager = model.config._attn_implementation == "eager"
        options = {"disable_compile": True} if is_eager else {"compile_config": settings}
        return greedy(model, 8, **inputs, cache_implementation="static", **options)

    torch.compiler.reset()
    ours, eager, calls = both_ways(model, run)
    assert_rows_match(ours, eager)
    assert_no_square(calls)
    assert uses_inductor or len(graphs) == 1


def test_an_encoder_that_was_written_for_eager_attention_alone():
    torch.manual_seed(0)
    model = transformers.SplinterModel(transformers.SplinterConfig(**COMMON)).eval()
    tokens = batch("none", "cpu")["input_ids"]
    ours, eager, _ = both_ways(model, lambda: model(tokens).last_hidden_state)
    assert_rows_match(ours, eager)


@pytest.mark.parametrize("name", ["smollm2", "gemma4"])
def test_the_timing_example(name, monkeypatch, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "time_models.py"))
    small = {"num_hidden_layers": 6, "hidden_size": 72, "intermediate_size": 8, "vocab_size": 64}
    example["CONFIGS"][name].update(small)
    monkeypatch.setattr(sys, "argv", ["", name, "--prompt=9", "--tokens=2", "--repeats=1"])
    with recorded_calls() as calls:
        example["main"]()
    assert len(calls) == 2 * 3 * 6
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[0] for row in rows] == ["sdpa", "foveal"]
    assert all(float(row[1]) > float(row[2]) > 0 for row in rows)
