"""examples/generate.py on a real model, beside the model's own eager attention."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import run_examples

import foveal

EXAMPLE = Path(__file__).parents[2] / "examples" / "generate.py"
SHORT = "What is the capital of France?"
LONG = "Sum this up: " + "The fovea is a small pit in the retina, where sight is sharpest. " * 8
TOKENS = 24


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


@pytest.fixture(scope="module")
def model_and_tokenizer(example):
    return example.load(example.DEFAULT_MODEL)


@pytest.mark.parametrize(
    ("prompts", "options"),
    [
        pytest.param([LONG], {}, id="one prompt"),
        pytest.param([SHORT, LONG], {}, id="padded batch"),
        pytest.param([SHORT], {"cache_implementation": "static"}, id="static cache"),
    ],
)
def test_greedy_tokens_equal_eager_attention(example, model_and_tokenizer, prompts, options):
    model, tokenizer = model_and_tokenizer

    def generate_with(implementation):
        model.set_attn_implementation(implementation)
        with foveal.trace() as calls:
            tokens = example.generate(
                model, tokenizer, prompts, TOKENS, min_new_tokens=TOKENS, **options
            )
        return tokens.tolist(), len(calls)

    eager_tokens, eager_calls = generate_with("eager")
    tokens, calls = generate_with("foveal")
    assert (eager_calls, calls) == (0, TOKENS * model.config.num_hidden_layers)
    assert tokens == eager_tokens


def test_command_answers(example, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), SHORT, "--max-tokens", "12"])
    with foveal.trace() as calls:
        example.main()
    assert calls
    assert "Paris" in capsys.readouterr().out


def test_the_manual():
    run_examples("docs/guide/transformers.md")
