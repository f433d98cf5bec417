"""Generates text with SmolLM2, as it is and with transformers' own layer code wrapped in `fuselet.fuse`."""

import argparse
import time
from contextlib import ExitStack
from statistics import median
from unittest.mock import patch

import torch
from huggingface_hub import get_hf_file_metadata, hf_hub_url
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from transformers.models.llama import modeling_llama

import fuselet

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def fuse_layers(model):
    """The norm, rotary and activation code, unchanged: where each lives, and its fused form."""
    places = [
        (modeling_llama.LlamaRMSNorm, "forward"),
        (modeling_llama, "apply_rotary_pos_emb"),
        (type(model.model.layers[0].mlp.act_fn), "forward"),
    ]
    return [(owner, name, fuselet.fuse(getattr(owner, name), strict=True)) for owner, name in places]


def hub_answers():
    """Asks once, because `from_pretrained` would go on retrying for most of a minute."""
    try:
        get_hf_file_metadata(hf_hub_url(MODEL, "config.json"))
    except Exception:  # which errors there are depends on the hub's HTTP client
        return False
    return True


def load(options):
    """The model, the prompt's tokens, and a function from tokens to text."""
    dtype = getattr(torch, options.dtype)
    if not options.random_weights:
        offline = not hub_answers()
        try:
            tokenizer = AutoTokenizer.from_pretrained(MODEL, local_files_only=offline)
            model = AutoModelForCausalLM.from_pretrained(MODEL, local_files_only=offline, dtype=dtype)
        except OSError:
            print(f"{MODEL} could not be downloaded.")
        else:
            chat = [{"role": "user", "content": options.prompt}]
            text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            return model, tokenizer(text, return_tensors="pt").input_ids, tokenizer.decode
    print("Using random weights of the same shape, so the output is token numbers and means nothing.")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(LlamaConfig(**SHAPE), dtype=dtype)
    return model, torch.tensor([list(options.prompt.encode())]), lambda tokens: " ".join(map(str, tokens))


def generate(model, prompt, count, replacements=()):
    """Greedy tokens, the logits that chose them, and the seconds it took."""
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(patch.object(*replacement))
        start = time.perf_counter()
        result = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=count,
            max_new_tokens=count,
            do_sample=False,
            pad_token_id=model.config.eos_token_id,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = result.sequences[0, prompt.shape[1] :].tolist()
        return tokens, torch.cat(result.logits), time.perf_counter() - start


def main():
    options = parse_arguments()
    model, prompt, decode = load(options)
    model, prompt = model.to(options.device).eval(), prompt.to(options.device)
    fused = fuse_layers(model)

    expected, expected_logits, _ = generate(model, prompt, options.tokens)
    tokens, logits, _ = generate(model, prompt, options.tokens, fused)
    print(f"\n> {options.prompt}\n{decode(tokens)}\n", flush=True)

    same = next((k for k, (a, b) in enumerate(zip(tokens, expected)) if a != b), len(tokens))
    difference = (logits - expected_logits)[: same + 1].abs().max()  # later steps saw different text
    print(
        f"agreement  {same} of {len(tokens)} tokens equal eager's; logits differ by at most {difference:.1e}"
    )
    stats = fuselet.stats()
    print(
        f"kernels    {stats.compiled} compiled and {stats.loaded} loaded from disk "
        f"in {stats.compile_seconds * 1e3:.0f} ms, for {stats.traces} traces",
        flush=True,
    )

    rounds = [[generate(model, prompt, options.tokens, way)[2] for way in ((), fused)] for _ in range(3)]
    eager_rate, fused_rate = (options.tokens / median(seconds) for seconds in zip(*rounds))
    where = torch.cuda.get_device_name(prompt.device) if prompt.is_cuda else "the CPU"
    print(
        f"tokens/s   eager {eager_rate:.1f}, fused {fused_rate:.1f} ({fused_rate / eager_rate:.2f}×), "
        f"in {options.dtype} on {where}"
    )


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=48, help="how many to generate")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    options = parser.parse_args()
    if options.tokens < 1 or not options.prompt:
        parser.error("--tokens must be at least 1, and --prompt must not be empty")
    return options


if __name__ == "__main__":
    main()
