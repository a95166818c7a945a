"""Which models take Foveal, and what those that cannot are told."""

import logging

import pytest
import shrink
import torch
import transformers
from any_inputs import images
from model_support import assert_rows_match, recorded_calls
from tiny_models import batch, tiny

CLASSES = shrink.model_classes()


def build(name, implementation):
    return shrink.tiny_model(name, CLASSES[name], implementation)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *[(name, "none of its layers") for name in ("mpnet", "deberta-v2", "bloom", "mamba")],
        *[(name, "a table of its own") for name in ("git", "superglue", "sam_vision_model")],
    ],
)
def test_a_model_that_would_never_call_foveal_is_refused(name, cause):
    with pytest.raises(ValueError, match=f"{CLASSES[name]} cannot take .*{cause}"):
        build(name, "foveal")
    model = build(name, "eager")
    with pytest.raises(ValueError, match=f"{CLASSES[name]} cannot take .*{cause}"):
        model.set_attn_implementation("foveal")
    assert model.config._attn_implementation == "eager"


def test_a_saved_model_is_refused(tmp_path):
    build("mpnet", "eager").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="MPNetModel cannot take"):
        transformers.AutoModel.from_pretrained(tmp_path, attn_implementation="foveal")


@pytest.mark.parametrize("loaded_with", ["foveal", "sdpa"])
@torch.no_grad()
def test_a_part_with_its_own_attention_keeps_it(loaded_with):
    model, eager = build("sam", loaded_with), build("sam", "eager")
    model.set_attn_implementation("foveal")
    eager.load_state_dict(model.state_dict())
    image = images(model, 1)
    with recorded_calls() as calls:
        assert_rows_match(model(**image).pred_masks, eager(**image).pred_masks)
    assert calls
    assert model.config.vision_config._attn_implementation == "sdpa"


@torch.no_grad()
def test_asking_for_the_weights_warns_as_with_sdpa(caplog, monkeypatch):
    model = tiny("llama", "cpu")
    model.set_attn_implementation("foveal")
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    assert model(**batch("none", "cpu"), output_attentions=True).attentions == ()
    assert "`foveal` attention does not support `output_attentions=True`" in caplog.text
