"""Inputs for a tiny model of any type, from the names of its parameters and settings."""

import inspect

import torch
from shrink import IMAGE, WIDTH


def takes(model, name):
    return name in inspect.signature(model.forward).parameters


def _setting(config, names, default):
    parts = ("vision_config", "encoder_config", "encoder", "backbone_config")
    for part in *(getattr(config, name, None) for name in parts), config:
        for name in names:
            if value := getattr(part, name, None):
                return value
    return default


def tokens(batch, length):
    return torch.randint(4, 24, (batch, length))


def images(model, batch):
    config = model.config
    channels = _setting(config, ["num_channels", "in_channels"], 3)
    if takes(model, "image_grid_thw") or takes(model, "grid_thw"):
        frames = _setting(config, ["temporal_patch_size"], 1)
        patch = channels * frames * _setting(config, ["patch_size"], 8) ** 2
        grid = "grid_thw" if takes(model, "grid_thw") else "image_grid_thw"
        pixels = "pixel_values" if takes(model, "pixel_values") else "hidden_states"
        return {pixels: torch.randn(16 * batch, patch), grid: torch.tensor([[1, 4, 4]] * batch)}
    size = _setting(config, ["image_size"], 2 * IMAGE)
    size = (size, size) if isinstance(size, int) else size
    return {"pixel_values": torch.randn(batch, channels, *size)}


def candidate_inputs(model, length):
    """Batches of two that the model may take, the likeliest first."""
    config, text = model.config, {"input_ids": tokens(2, length)}
    bins = _setting(config, ["num_mel_bins", "feature_size", "input_feat_per_channel"], 80)
    bins = _setting(config, ["feature_projection_input_dim", "input_dim"], bins)
    image = images(model, 2)
    frames = _setting(config, ["num_frames"], 2)
    video = [x.unsqueeze(1).repeat_interleave(frames, 1) for x in image.values()]
    slots = (torch.arange(length) < 2).expand(2, -1)
    decoder = {"decoder_input_ids": tokens(2, 5)} if takes(model, "decoder_input_ids") else {}
    for inputs in [
        text,
        image,
        text | image,
        {"pixel_values": video[0]},
        {"pixel_values_videos": video[0]},
        {"input_features": torch.randn(2, 96, bins)},
        {"input_features": torch.randn(2, bins, 32)},
        {
            "input_features": torch.randn(2, bins, 100),
            "input_features_mask": torch.ones(2, 100).long(),
        },
        text | {"bbox": torch.randint(20, (2, length, 2)).repeat(1, 1, 2)},
        text | {"pixel_values": video[0]},
        text | {"pixel_values_videos": video[0]},
        {"input_values": torch.randn(2, _setting(config, ["max_length"], 32), bins)},
        {"input_values": torch.randn(2, 4000)},
        {"input_values": torch.randn(2, 1, 4000)},
        text | image | {"qformer_input_ids": tokens(2, 5)},
        text | {"image_embeds": torch.randn(2, 2, WIDTH), "image_embeds_position_mask": slots},
        text | {"pixel_values": video[0], "image_attention_mask": torch.ones(2, length, frames)},
        {
            "pixel_values": torch.randn(2, 16, 192),
            "pixel_attention_mask": (torch.arange(16) < torch.tensor([[16], [12]])).long(),
            "spatial_shapes": torch.tensor([[4, 4], [3, 4]]),
        },
        {"flattened_patches": torch.rand(2, length, 770)},
        {"input_features": torch.randn(2, 24, 4 * bins)},
        {"inputs_embeds": torch.randn(2, length, WIDTH)},
        {"past_values": torch.randn(2, 64)},
        {"past_values": torch.randn(2, _setting(config, ["context_length"], 32), 1)},
    ]:
        if all(takes(model, name) for name in inputs):
            yield inputs | decoder
