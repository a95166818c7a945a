"""Makes a tiny model of any type of transformers, from the names of its settings."""

import copy
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY, WIDTH, HEADS, IMAGE = 128, 64, 4, 32
MOST_WEIGHTS = 25_000_000
# The first rule that matches a setting's whole name gives its greatest value.
SIZES = {
    r".*vocab_size.*": VOCABULARY,
    r"(num|n)_(key_value|kv)_heads|.*_num_key_value_heads": 2,
    r"(.*_)?(num|n)_(\w+_)?heads?|.*attention_heads|heads": HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(.*_)?head_(dim|size)|d_kv|d_head|kv_channels|.*_lora_rank|.*state_size|.*d_state": 16,
    r"(.*_)?(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|d_model).*": WIDTH,
    r"n_embd|dim|width|(projection|output|proj)_dim|hidden": WIDTH,
    r".*(intermediate_size|intermediate_dim|ffn_dim|ff_dim|feedforward|mlp_dim).*|d_ff": WIDTH,
    r".*(experts_per_tok|experts_per_token|moe_topk|moe_k|top_k_experts)|top_k": 2,
    r"(.*_)?(num|n)_(\w+_)?experts": 4,
    r".*_layer_period|full_attention_interval": 2,
    r".*_layer_offset|n_groups?|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"mamba_n_groups": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|index_topk": 4,
    r"linear_num_.*_heads|num_conv_pos_embeddings|num_conv_pos_embedding_groups": 4,
    r"max_position_embeddings|n_positions": 512,
    r"max_source_positions|.*chunk_size|num_queries": 16,
    r"emb_dim|d_latents|.*base_channels|adapter_(in|out)_dim|vision_output_dim": WIDTH,
    r"projector_(in|out)put_dim|encoder_hash_byte_group_vocab|decoder_dim|.*_hidden": WIDTH,
    r"upsample_groups|codebook_dim|vector_quantization_hidden_dimension": WIDTH,
    r"num_filters|.*_n_filters|upsample_initial_channel|max_recursion_depth": 8,
    r"image_size": IMAGE,
    r"patch_size": 8,
}
# Settings that have no default in some types, which then cannot be built.
NEEDED = {
    "head_dim": 16,
    "num_key_value_heads": HEADS,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "moe_intermediate_size": WIDTH,
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "prediction_length": 4,
}
# Each is tried if those before it gave no model that runs. The last two cut one axis only.
WAYS = ("grouped heads", "equal heads", "shallow", "narrow")
CUT_IF_SHALLOW = (
    r".*vocab_size.*|.*experts.*|.*(intermediate_size|ffn_dim)|.*_layer_(period|offset)"
)
DEPTH = r"(num|n)_(?!feat)(\w+_)?layers?|(en|de)coder_layers|depth|layers"
RESNET = {"model_type": "resnet", "depths": [1] * 4, "hidden_sizes": [16] * 4, "embedding_size": 16}
AUTO_CLASSES = [
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES",
    "MODEL_FOR_MASKED_LM_MAPPING_NAMES",
    "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "MODEL_MAPPING_NAMES",
]


TWO_KINDS = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
SAM = {
    "prompt_encoder_config": {"image_size": IMAGE, "patch_size": 8, "hidden_size": WIDTH},
    "vision_config": {
        "image_size": IMAGE, "patch_size": 8, "hidden_size": WIDTH, "output_channels": WIDTH,
        "num_pos_feats": WIDTH // 2, "num_hidden_layers": 2, "num_attention_heads": HEADS,
        "mlp_dim": WIDTH, "global_attn_indexes": [1], "window_size": 2,
    },
}  # fmt: skip
# What the names do not tell, or a default that leaves the model without attention.
BY_TYPE = {
    "bailing_hybrid": {"n_group": 1, "topk_group": 1, "num_experts": 8},
    "chameleon": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "blip-2": {"image_token_index": VOCABULARY - 1},
    "emu3": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "eomt": {"num_hidden_layers": 2, "num_blocks": 1},
    "eomt_dinov3": {"num_hidden_layers": 2, "num_blocks": 1},
    "dots3_note_text": {"num_key_value_heads": HEADS},
    "hy_v4_vl_text": {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "instructblip": {"image_token_index": VOCABULARY - 1},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
    "align_vision_model": {"width_coefficient": 0.1, "depth_coefficient": 0.1},
    "falcon_h1": {"mamba_d_ssm": 2 * WIDTH},
    "gemma3n_text": {"intermediate_size": WIDTH},
    "glm5_next_text": {"index_topk": 16},
    "granitemoehybrid": TWO_KINDS | {"layer_types": ["mamba", "attention"]},
    "lfm2": TWO_KINDS,
    "lfm2_moe": TWO_KINDS,
    "mobilebert": {"intra_bottleneck_size": WIDTH, "true_hidden_size": WIDTH},
    "patchtsmixer": {"self_attn": True},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": WIDTH},
    "sam": SAM,
    "sam_hq": SAM | {"mask_decoder_config": {"hidden_size": WIDTH, "vit_dim": WIDTH}},
    "sam2_hiera_det_model": {"blocks_per_stage": [1, 1, 2, 1], "global_attention_blocks": [3]},
    "vjepa2": {"crop_size": 2 * IMAGE, "frames_per_clip": 2},
    "yolos": {"image_size": [IMAGE, IMAGE]},
    "sam3_lite_text_text_model": {"num_hidden_layers": 3},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"attention_hidden_size": 2 * WIDTH},
}


def model_classes():
    """The name of one class for each model type, with a head that generates if there is one."""
    others = sorted(name for name in vars(modeling_auto) if re.match("MODEL_.*_NAMES$", name))
    classes = {}
    for mapping in AUTO_CLASSES + others:
        for model_type, name in getattr(modeling_auto, mapping).items():
            classes.setdefault(model_type, name if isinstance(name, str) else name[0])
    return dict(sorted(classes.items()))


def _kept_layers(settings, depth):
    """Two layers or more, with one of each kind."""
    lists = [x for x in settings.values() if isinstance(x, list | tuple) and len(x) == depth]
    kinds = [str([x[n] for x in lists if len(set(map(str, x))) < 5]) for n in range(depth)]
    firsts = {kinds.index(kind) for kind in kinds}
    return sorted(firsts if len(firsts) > 1 else {0, 1})


def _chosen_by_parent(part):
    defaults = type(part)().to_dict()
    derived = ("stage_names", "per_layer_config")
    settings = {name: x for name, x in part.to_dict().items() if name not in derived}
    return {name: x for name, x in settings.items() if x != defaults.get(name)}


def _is_about_layers(name, value, depth):
    is_list = isinstance(value, list | tuple) and len(value) == depth
    return is_list or re.fullmatch(f"{DEPTH}|.*layer_ind.*|out_indices", name)


def _smaller(config, way):
    """The settings that differ from those of `config`."""
    settings, changes = config.to_dict(), {}
    depth = settings.get(config.attribute_map.get("num_hidden_layers", "num_hidden_layers"))
    kept = _kept_layers(settings, depth) if isinstance(depth, int) and depth > 4 else None
    for name, value in settings.items():
        if way == "narrow" and _is_about_layers(name, value, depth):
            continue
        if isinstance(part := vars(config).get(name), transformers.PreTrainedConfig):
            is_timm = part.model_type == "timm_backbone"
            small = _chosen_by_parent(part) | _smaller(part, way) | {"model_type": part.model_type}
            changes[name] = RESNET | {"out_indices": part.out_indices} if is_timm else small
        elif value is None and name in NEEDED and way == "equal heads":
            changes[name] = NEEDED[name]
        elif kept and isinstance(value, list | tuple) and len(value) == depth:
            changes[name] = [value[n] for n in kept]
        elif name == "depths" and isinstance(value, list | tuple):
            changes[name] = [1] * len(value)
        elif name == "num_heads" and isinstance(value, list | tuple):
            changes[name] = [2] * len(value)
        elif name == "attn_layer_indices":
            changes[name] = [1]
        elif name == "decoder_in_channels":
            changes[name] = [min(channels, WIDTH) for channels in value]
        elif name == "conv_dim":
            changes[name] = [16] * len(value)
        elif name == "out_indices" and value and "depths" not in settings and kept:
            changes |= {name: list(range(1, len(value) + 1)), "out_features": None}
        elif re.search("feature_layer|layer_ind|visual_indexes", name) and value:
            changes[name] = -1 if isinstance(value, int) else [0, 1][: len(value)]
        elif type(value) is not int:
            continue
        elif re.search("token_(id|index)$", name):
            if value >= VOCABULARY:
                changes[name] = VOCABULARY - 1 - sum("token_i" in other for other in changes)
        elif way == "shallow" and not re.fullmatch(f"{CUT_IF_SHALLOW}|{DEPTH}", name):
            continue
        elif name == "head_dim" and value == settings.get("qk_rope_head_dim"):
            changes[name] = 8
        elif way == "equal heads" and re.search("key_value_heads|kv_heads", name):
            changes[name] = HEADS
        elif sizes := [size for rule, size in SIZES.items() if re.fullmatch(rule, name)]:
            changes[name] = min(value, sizes[0])
        elif re.fullmatch(DEPTH, name):
            changes[name] = (
                len(kept) if kept and value == depth else min(value, 4 if not kept else 2)
            )
    if kept and "out_indices" in changes:
        changes["num_hidden_layers"] = max(len(kept), len(changes["out_indices"]))
    changes.pop("stage_names", None)
    if way == "shallow":
        return changes
    if sections := (settings.get("rope_parameters") or {}).get("mrope_section"):
        angles = max(sum(sections) * 16 // (settings.get("head_dim") or 128), 3)
        changes["rope_parameters"] = settings["rope_parameters"] | {
            "mrope_section": _thirds(angles)
        }
    if {"depths", "embed_dim", "window_size"} <= set(settings):  # Stages that double in width.
        changes.update(embed_dim=8, patch_size=1, window_size=4)
        changes.pop("hidden_size", None)
    for name in settings:
        if re.fullmatch("mamba_(d_head|head_dim|headdim)", name):
            changes[name] = WIDTH * settings.get("mamba_expand", 2) // HEADS
    return changes | BY_TYPE.get(config.model_type, {})


def _thirds(count):
    return [count - 2 * (count // 3), count // 3, count // 3]


def _fit_rotary_sections(model):
    """Multimodal rotary embeddings split a head's angles among three axes."""
    for module in model.modules():
        if hasattr(module, "inv_freq") and hasattr(module, "config"):
            sections = _thirds(len(module.inv_freq))
            if hasattr(module, "mrope_section"):
                module.mrope_section = sections
            if "_vl" in module.config.model_type or hasattr(module, "mrope_section"):
                (getattr(module.config, "rope_parameters", None) or {})["mrope_section"] = sections


def tiny_model(model_type, class_name, implementation, way=WAYS[0]):
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind(**_smaller(kind(), way))
    config._attn_implementation, config._experts_implementation = implementation, "eager"
    with torch.device("meta"):
        weights = getattr(transformers, class_name)(copy.deepcopy(config)).state_dict()
    if sum(x.numel() for x in weights.values()) > MOST_WEIGHTS:
        name, largest = max(weights.items(), key=lambda item: item[1].numel())
        raise MemoryError(f"{name} is {list(largest.shape)}")
    model = getattr(transformers, class_name)(config).eval()
    # With the usual small weights and closed gates, attention would hardly change the result.
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.is_floating_point() and weight.numel():
            if weight.ndim > 1:
                weight.data.normal_(std=(weight.numel() / len(weight)) ** -0.5)
            elif weight.abs().max() < 0.01:
                weight.data.normal_(std=0.3)
    _fit_rotary_sections(model)
    return model
