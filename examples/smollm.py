"""What the examples on SmolLM2 share: loading it, training an adapter, and comparing two ways to generate."""

import argparse
import time
from pydoc_data.topics import topics
from statistics import median

import torch
from huggingface_hub import get_hf_file_metadata, hf_hub_url
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import fuselet
from fuselet.bench.llamas import SHAPES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = SHAPES["135M"]
TEXT = "\n\n".join(topics.values())  # Python's language reference, which comes with Python


def parse_arguments(description, add_more=lambda parser: None):
    def positive(text):
        if int(text) < 1:
            raise argparse.ArgumentTypeError(f"{text} must be at least 1")
        return int(text)

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--prompt", default="What does the Python statement 'assert' do?")
    parser.add_argument("--tokens", type=positive, default=48, help="how many to generate")
    parser.add_argument("--steps", type=positive, default=16, help="how many to train for")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    add_more(parser)
    options = parser.parse_args()
    if not options.prompt:
        parser.error("--prompt must not be empty")
    return options


class Bytes:
    """Stands in for the tokenizer when there is none."""

    def encode(self, text, **_):
        return list(text.encode())

    def decode(self, tokens, **_):
        return " ".join(map(str, tokens))

    def apply_chat_template(self, chat, **_):
        return " ".join(turn["content"] for turn in chat)


def hub_answers():
    """Asks once, because `from_pretrained` would go on retrying for most of a minute."""
    try:
        get_hf_file_metadata(hf_hub_url(MODEL, "config.json"))
    except Exception:  # which errors there are depends on the hub's HTTP client
        return False
    return True


def load(options):
    """The model and its tokenizer."""
    dtype = getattr(torch, options.dtype)
    torch.manual_seed(0)
    if not options.random_weights:
        offline = not hub_answers()
        try:
            tokenizer = AutoTokenizer.from_pretrained(MODEL, local_files_only=offline)
            model = AutoModelForCausalLM.from_pretrained(MODEL, local_files_only=offline, dtype=dtype)
        except OSError:
            print(f"{MODEL} could not be downloaded.")
        else:
            return model.to(options.device).eval(), tokenizer
    print("Using random weights of the same shape, so the output is token numbers and means nothing.")
    with torch.device(options.device):
        return AutoModelForCausalLM.from_config(LlamaConfig(**SHAPE), dtype=dtype).eval(), Bytes()


def with_lora(model):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))


def batches(tokenizer, options, length=96):
    """Passages to train on, one a step, and four more that are held out. They come from all over the text."""
    tokens = torch.tensor(tokenizer.encode(TEXT, verbose=False), device=options.device)
    passages = tokens[: len(tokens) // length * length].view(-1, length)
    passages = passages[torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))]
    return passages[4:][torch.arange(options.steps) % (len(passages) - 4), None], passages[:4]


@torch.no_grad()
def loss_on(model, passages):
    return model(input_ids=passages, labels=passages, use_cache=False).loss.item()


def train(model, optimizer_class, batches):
    """Gives each step's loss and seconds."""
    optimizer = optimizer_class([p for p in model.parameters() if p.requires_grad], lr=5e-4)
    for batch in batches:
        start = time.perf_counter()
        loss = model.train()(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        model.eval()
        yield loss.item(), time.perf_counter() - start


def generate(model, tokenizer, options, with_logits=False):
    """Greedy tokens, the logits that chose them if they are wanted, and the seconds it took."""
    chat = [{"role": "user", "content": options.prompt}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt, start = torch.tensor([tokenizer.encode(text)], device=options.device), time.perf_counter()
    result = model.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=options.tokens,
        max_new_tokens=options.tokens,
        do_sample=False,
        pad_token_id=model.config.eos_token_id,
        output_logits=with_logits,
        return_dict_in_generate=True,
    )
    tokens = result.sequences[0, prompt.shape[1] :].tolist()
    return tokens, with_logits and torch.cat(result.logits), time.perf_counter() - start


def compare(plain, fused, tokenizer, options):
    """Each way is a function that gives what `generate` does."""
    print(f"\n> {options.prompt}")
    expected, expected_logits, _ = plain(with_logits=True)
    print(f"\nbefore: {tokenizer.decode(expected)}", flush=True)
    tokens, logits, _ = fused(with_logits=True)
    print(f"\nafter:  {tokenizer.decode(tokens)}\n", flush=True)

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
    fused()
    rounds = [[way()[2] for way in (plain, fused)] for _ in range(3)]
    eager_rate, fused_rate = (options.tokens / median(seconds) for seconds in zip(*rounds))
    where = torch.cuda.get_device_name(logits.device) if logits.is_cuda else "the CPU"
    print(
        f"tokens/s   eager {eager_rate:.1f}, fuselet {fused_rate:.1f} ({fused_rate / eager_rate:.2f}×), "
        f"in {options.dtype} on {where}"
    )
