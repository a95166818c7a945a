"""A real engine generates a real model's tokens through Foveal."""

from engine_support import SMOLLM2, assert_greedy, engine, generate, recorded_calls
from transformers import AutoModelForCausalLM, AutoTokenizer

LAYERS = 30
SYSTEM = (
    "You are a patient teacher of geography. Answer each question in one short sentence, name "
    "the country and its largest river, and never add anything that was not asked for. "
)
QUESTIONS = [
    "What is the capital of France?",
    "Which mountain is the highest in Africa, and how high is it?",
    "Where is Lima?",
]


def test_prefix_caching_chunked_prefill_and_preemption():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    prompts = [tokenizer.encode(SYSTEM + question) for question in QUESTIONS]
    scarce = {"num_gpu_blocks_override": 7, "max_model_len": 80, "max_num_batched_tokens": 24}
    with (
        engine(SMOLLM2, max_num_seqs=4, disable_log_stats=False, **scarce) as llm,
        recorded_calls() as calls,
    ):
        generated = generate(llm, prompts, 20)
        counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    model = AutoModelForCausalLM.from_pretrained(
        SMOLLM2, dtype="float32", attn_implementation="eager"
    )
    assert_greedy(model, prompts, generated)

    assert counts["vllm:num_preemptions"] > 0
    assert counts["vllm:prefix_cache_hits"] > 0
    steps = calls[::LAYERS]
    assert len(calls) == LAYERS * len(steps) >= LAYERS * 20
    assert len({id(call["step"]) for call in calls}) == 1
    queries = [step["q_offsets"].diff() for step in steps]
    assert any(n.min() == 1 < n.max() for n in queries), "no step mixed prompts and decoding"
    assert any(((n > 1) & (n < s["kv_lengths"])).any() for n, s in zip(queries, steps, strict=True))
    assert any(len(s["page_table"]) > len(s["page_table"][:, 0].unique()) for s in steps)
