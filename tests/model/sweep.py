"""Runs model types of transformers with Foveal, beside sdpa and eager attention.

    python tests/model/sweep.py [MODEL_TYPE...]

Prints a line of JSON for each type, or for all. Each runs in a child with limited time and memory.
"""

import gc
import json
import os
import re
import resource
import signal
import sys
import warnings
from functools import partial

import huggingface_hub
import shrink
import torch
import transformers
from any_inputs import candidate_inputs, images, takes
from model_support import greedy, recorded_calls
from torch.utils._pytree import tree_leaves

LENGTHS, REAL_TOKENS = [5, 7], 8
TOKENS = sum(LENGTHS)
LIMIT = 1e-4
# Their sdpa is causal only beside padding, while their masks always are. Doge's is so in 5.17.
FAULTY_WITH_SDPA = ("paligemma", "colpali", "doge")
CPU_SECONDS, BYTES = 10, 4 << 30


def describe(error):
    return f"{type(error).__name__}: {error}"[:200]


def switch(model, implementation):
    """`set_attn_implementation` passes over some parts, which would then be their own reference."""
    models = [part for part in model.modules() if isinstance(part, transformers.PreTrainedModel)]
    lack_sdpa = [id(part.config) for part in models if not part._supports_sdpa]
    for part in model.modules():
        config = getattr(part, "config", None)
        if getattr(config, "_attn_implementation", None) == "foveal" or hasattr(config, "is_swept"):
            is_lacking = implementation == "sdpa" and id(config) in lack_sdpa
            config._attn_implementation_internal = "eager" if is_lacking else implementation
            config.is_swept = True


def results(model, implementation, run):
    switch(model, implementation)
    torch.manual_seed(0)
    found = run()
    found = [x for x in tree_leaves(found) if torch.is_tensor(x) and x.is_floating_point()]
    return [x for x in found if x.numel()]


def distance(ours, theirs):
    def relative(x, y):
        x, y = (z.double().where(y.abs() < 1e30, 0) for z in (x, y))
        return ((x - y).norm() / y.norm().clamp(min=1e-9)).nan_to_num(1e9).item()

    return max(relative(x, y) for x, y in zip(ours, theirs, strict=True))


def compare(model, run, reference=None, may_refuse=False):
    """None if no other attention can run it either. Where sdpa and eager attention disagree, one of
    them is at fault, and sdpa is what users get by default."""
    expected = None
    for implementation in ["sdpa"] * (model.config.model_type not in FAULTY_WITH_SDPA) + ["eager"]:
        try:
            expected = results(model, implementation, reference or run)
            break
        except Exception:
            continue
    if not expected or any(x.isnan().any() for x in expected):
        return None
    try:
        ours = results(model, "foveal", run)
    except Exception as error:
        # The second is transformers' own, for recurrent layers whose kernels are not installed.
        is_refusal = may_refuse and re.search("packs sequences|keep packed sequences", str(error))
        return "refused" if is_refusal else f"wrong: {describe(error)}"
    if (error := distance(ours, expected)) >= LIMIT:
        return f"wrong: {error:.1e} from {implementation}"
    return "equal"


def outputs(model, inputs):
    output = model(**inputs)
    if isinstance(output, dict):
        return [value for name, value in output.items() if "attentions" not in name]
    return output


def at_real_tokens(model, inputs, is_real):
    """Padding that sees no key gets 0 from Foveal and sdpa, and a mean from eager attention."""
    tensors = [x for x in tree_leaves(outputs(model, inputs)) if torch.is_tensor(x)]
    with_class = torch.nn.functional.pad(is_real, (0, 1), value=True)  # A class token comes last.
    masks = {mask.shape: mask for mask in (is_real, with_class)}
    return [x[masks[x.shape[:2]]] if x.shape[:2] in masks else x for x in tensors]


def padded_cases(model, inputs):
    first = next(iter(inputs.values()))
    length = first.shape[-1 if "input_values" in inputs else 1]
    if not takes(model, "attention_mask") or next(iter(inputs)).startswith("pixel"):
        return
    right = torch.arange(length) < torch.tensor([[length], [length * REAL_TOKENS // TOKENS]])
    sides = {"right": right, "left": right.flip(1)} if "input_ids" in inputs else {"right": right}
    for side, is_real in sides.items():
        given = inputs | {"attention_mask": is_real.long()}
        yield f"{side} padding", compare(model, partial(at_real_tokens, model, given, is_real))
    if "input_ids" in inputs and model.can_generate():
        given.pop("decoder_input_ids", None)
        given |= {"disable_compile": True, "pad_token_id": 0, "num_beams": 1}
        if model.config.is_encoder_decoder:
            given["decoder_start_token_id"] = 1
        yield (
            "generation",
            (
                compare(model, lambda: greedy(model, 2, **given, cache_implementation="static"))
                or compare(model, lambda: greedy(model, 2, **given))
            ),
        )


def per_token(output):
    return output.get("logits", output.get("last_hidden_state"))


def packed_case(model, sequences, marks, extras=None):
    """`extras`, such as an image, belong to the first sequence."""
    lengths = [x.shape[1] for x in sequences]
    positions = [torch.arange(n)[None] for n in lengths]
    starts = torch.tensor([0, *lengths]).cumsum(0).int()
    offsets = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
    offsets |= {"max_length_q": max(lengths), "max_length_k": max(lengths)}
    numbers = {"seq_idx": torch.arange(2).repeat_interleave(torch.tensor(lengths)).int()[None]}
    given = {"position_ids": {}, "cu_seq_lens": offsets, "seq_idx": offsets | numbers}[marks]
    given = given | (extras or {})

    def alone():
        parts = zip(sequences, positions, [extras or {}, {}], strict=True)
        outputs = [model(input_ids=ids, position_ids=at, **rest) for ids, at, rest in parts]
        return torch.cat([per_token(output) for output in outputs], 1)

    def together():
        ids, at = torch.cat(sequences, 1), torch.cat(positions, 1)
        return per_token(model(input_ids=ids, position_ids=at, **given))

    return compare(model, together, alone, may_refuse=True)


def image_tokens(model, image):
    """The tokens that stand for `image`, or None if it is not plain how to make them."""
    try:
        features = tree_leaves(model.get_image_features(**image).pooler_output)[0]
        return torch.full((1, features.numel() // shrink.WIDTH), model.config.image_token_id)
    except Exception:
        return None


def cases(model, inputs):
    yield "plain", compare(model, lambda: outputs(model, inputs))
    yield "eager", compare_with_eager(model, inputs)
    yield from padded_cases(model, inputs)
    if list(inputs) == ["input_ids"] and takes(model, "position_ids"):
        first, second = inputs["input_ids"][:1].split(LENGTHS, 1)
        for marks in "position_ids", "cu_seq_lens":
            yield marks, (verdict := packed_case(model, [first, second], marks))
        if verdict == "refused":
            yield "seq_idx", packed_case(model, [first, second], "seq_idx")
        image = images(model, 1)
        if (slots := image_tokens(model, image)) is not None:
            first = torch.cat([first, slots], 1)
            yield "image", packed_case(model, [first, second], "cu_seq_lens", image)


def compare_with_eager(model, inputs):
    def run(implementation):
        return results(model, implementation, lambda: outputs(model, inputs))

    if distance(run("foveal"), eager := run("eager")) < LIMIT:
        return "equal"
    return "eager differs from sdpa" if distance(run("sdpa"), eager) >= LIMIT else "wrong"


def builds_with_eager(model_type, class_name, way):
    try:
        return bool(shrink.tiny_model(model_type, class_name, "eager", way))
    except Exception:
        return False


def load(model_type, class_name):
    """A tiny model with inputs that it runs on, or the cause if there is none."""
    causes = []
    for way in shrink.WAYS:
        try:
            model = shrink.tiny_model(model_type, class_name, "foveal", way)
        except Exception as error:
            if "cannot take" in str(error) or builds_with_eager(model_type, class_name, way):
                raise
            causes.append(describe(error))
            continue
        for inputs in candidate_inputs(model, TOKENS):
            try:
                if results(model, "eager", partial(outputs, model, inputs)):
                    return model, inputs
            except Exception as error:
                causes.append(describe(error))
    return None, "; ".join(dict.fromkeys(causes)) or "no inputs are known"


@torch.no_grad()
def sweep(model_type, class_name):
    try:
        model, inputs = load(model_type, class_name)
    except ValueError as error:
        outcome = "refused at load" if "cannot take" in str(error) else "wrong"
        return {"outcome": outcome, "cause": describe(error)}
    if model is None:
        return {"outcome": "not shrunk", "cause": inputs}
    with recorded_calls() as calls:
        found = {name: verdict for name, verdict in cases(model, inputs) if verdict}
    if "plain" not in found:
        return {"outcome": "not shrunk", "cause": "its results are not finite"}
    if not calls:
        found["calls"] = "wrong: Foveal is never called"
    is_wrong = any(verdict.startswith("wrong") for verdict in found.values())
    return {"outcome": "wrong" if is_wrong else "equal", "cases": found}


def report(model_type, result):
    print(json.dumps({"type": model_type, **result}), flush=True)


def sweep_in_child(model_type, class_name):
    if (child := os.fork()) == 0:
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
        try:
            report(model_type, sweep(model_type, class_name))
        except Exception as error:
            report(model_type, {"outcome": "wrong", "cause": describe(error)})
        os._exit(0)
    if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        outcome = "not shrunk" if code == -signal.SIGKILL else "wrong"
        report(model_type, {"outcome": outcome, "cause": f"ended by {signal.Signals(-code).name}"})


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # Some defaults name a published backbone.
    classes = shrink.model_classes()
    # What this imports, the children need not import again, and the collector need not visit.
    sweep("llama", classes["llama"])
    gc.freeze()
    for model_type in sys.argv[1:] or classes:
        sweep_in_child(model_type, classes[model_type])
    gc.unfreeze()


if __name__ == "__main__":
    main()
