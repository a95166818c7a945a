"""Tiny random models of other libraries, with the switch as the only change."""

import pytest
from torch_support import on_each_device, randn, torch

import foveal
import foveal.torch

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_switch_changes_nothing(model, run, calls_expected):
    """`run` gives a tensor. Its values and the gradients are compared."""

    def results():
        with torch.no_grad():
            out = run()
        loss = (run() * randn(*out.shape, device=out.device)).sum()
        gradients = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
        return out, torch.cat([x.flatten() for x in gradients if x is not None])

    theirs = results()
    with foveal.torch.enable(), foveal.trace() as calls:
        ours = results()
    for actual, expected in zip(ours, theirs, strict=True):
        assert (actual - expected).norm() <= 1e-3 * expected.norm()
    # Inference comes first. A GPU may leave training in f32 to PyTorch.
    assert all(call.route for call in calls[:calls_expected]), calls
    if ours[0].is_cpu:
        assert [bool(call.route) for call in calls] == [True] * 3 * calls_expected, calls


def unet(diffusers):
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=16,
        attention_head_dim=2,
        norm_num_groups=8,
    )
    text = {"encoder_hidden_states": randn(2, 7, 16), "encoder_attention_mask": randn(2, 7) > -1}
    return model, {"sample": randn(2, 4, 8, 8), "timestep": torch.tensor([3, 9])} | text, 8


def dit(diffusers):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 24, "num_layers": 2, "sample_size": 8}
    inputs = {"timestep": torch.tensor([3, 9]), "class_labels": torch.tensor([1, 2])}
    return (
        diffusers.DiTTransformer2DModel(**sizes),
        {"hidden_states": randn(2, 4, 8, 8)} | inputs,
        2,
    )


def flux(diffusers):
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    )
    inputs = {
        "hidden_states": randn(2, 16, 4),
        "encoder_hidden_states": randn(2, 7, 8),
        "pooled_projections": randn(2, 8),
        "timestep": torch.tensor([0.3, 0.9]),
        "img_ids": randn(16, 3),
        "txt_ids": randn(7, 3),
    }
    return model, inputs, 3


@on_each_device
@pytest.mark.parametrize("make", [unet, dit, flux])
def test_diffusers(device, make):
    torch.manual_seed(0)
    model, inputs, calls = make(pytest.importorskip("diffusers"))
    model, inputs = model.eval().to(device), {name: x.to(device) for name, x in inputs.items()}
    assert_switch_changes_nothing(model, lambda: model(**inputs).sample, calls)


FLAT = {"depth": 2, "embed_dim": 48, "num_heads": 2}
TIMM = {
    "vit_tiny_patch16_224": (FLAT, 2),
    "beit_base_patch16_224": (FLAT, 2),
    "eva02_tiny_patch14_224": (FLAT, 2),
    "vit_base_patch16_siglip_224": (FLAT, 3),
    "cait_xxs24_224": (FLAT, 2),
    "pvt_v2_b0": ({"depths": (1, 1, 1, 1)}, 4),
}


@on_each_device
@pytest.mark.parametrize("name", TIMM)
def test_timm(device, name):
    torch.manual_seed(0)
    sizes, calls = TIMM[name]
    model = pytest.importorskip("timm").create_model(name, **sizes).eval().to(device)
    image = randn(1, 3, 224, 224, device=device)
    assert_switch_changes_nothing(model, lambda: model(image), calls)


def test_sentence_transformers():
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    texts = ["A short one.", "A sentence that is long enough to have the other one padded."]
    theirs = model.encode(texts, convert_to_tensor=True)
    with foveal.torch.enable(), foveal.trace() as calls:
        torch.testing.assert_close(model.encode(texts, convert_to_tensor=True), theirs)
    assert [bool(call.route) for call in calls] == [True] * 6
