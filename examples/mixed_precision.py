"""Fine-tunes distilgpt2 under float16 autocast, with fuselet's scaler and AdamW beside torch's.

The text is Python's own reference manual, unless a file is given. One step gets an infinite gradient.
"""

import argparse
import copy
import time
from contextlib import nullcontext
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer

import fuselet

MODEL = "distilbert/distilgpt2"
LEARNING_RATE, MAX_NORM = 5e-5, 1.0
SCALER = {"init_scale": 2.0**12, "growth_interval": 4}


class WithFuselet:
    def __init__(self, model, device):
        self.model, self.scaler = model, fuselet.GradScaler(device, **SCALER)
        self.optimizer = fuselet.optim.AdamW(model.parameters(), LEARNING_RATE, max_grad_norm=MAX_NORM)

    def update(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()


class WithTorch:
    def __init__(self, model, device):
        self.model, self.scaler = model, torch.amp.GradScaler(device, **SCALER)
        self.optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)

    def update(self):
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()


class HalfProductsInFloat32(TorchDispatchMode):
    """Most CPUs take minutes over float16 matrix products. This rounds as a GPU does, at float32's speed."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_product = op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm)
        if is_product and args[0].dtype == torch.float16:
            return op(*(x.float() for x in args), **(kwargs or {})).half()
        return op(*args, **(kwargs or {}))


def train_step(trainer, tokens, overflows):
    """The loss, the scale after the step, and the seconds from the end of backward to the end of the step."""
    trainer.optimizer.zero_grad()
    with HalfProductsInFloat32() if tokens.is_cpu else nullcontext():
        with torch.autocast(tokens.device.type, torch.float16):
            loss = trainer.model(tokens, labels=tokens).loss
        trainer.scaler.scale(loss).backward()
    if overflows:
        next(trainer.model.parameters()).grad[0, 0] = torch.inf
    loss = loss.item()  # waits for the device
    start = time.perf_counter()
    trainer.update()
    scale = trainer.scaler.get_scale()
    return loss, scale, time.perf_counter() - start


def load(options):
    """The model, and the text's tokens."""
    text = options.text.read_text() if options.text else "\n\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids[0]
    return AutoModelForCausalLM.from_pretrained(MODEL), tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--length", type=int, default=32, help="tokens in a sequence")
    parser.add_argument("--batch", type=int, default=1, help="sequences in a step")
    parser.add_argument("--overflow-at", type=int, default=5, help="the step that gets an infinite gradient")
    parser.add_argument("--text", type=Path, help="a text file to train on")
    options = parser.parse_args()

    model, tokens = load(options)
    needed = options.steps * options.batch * options.length
    if len(tokens) < needed:
        parser.error(f"the text has {len(tokens)} tokens but these steps need {needed}")
    batches = tokens[:needed].view(options.steps, options.batch, options.length).to(options.device)
    model.to(options.device).eval()  # no dropout, so that both runs compute the same function
    kind = batches.device.type
    trainers = WithFuselet(copy.deepcopy(model), kind), WithTorch(model, kind)

    print("step   loss: fuselet    torch   scale: fuselet    torch")
    rows = []
    for step, batch in enumerate(batches):
        overflows = step == options.overflow_at
        ours, theirs = (train_step(trainer, batch, overflows) for trainer in trainers)
        rows.append((ours, theirs))
        note = "   overflow injected" if overflows else ""
        print(f"{step:4} {ours[0]:15.4f} {theirs[0]:8.4f} {ours[1]:16.0f} {theirs[1]:8.0f}{note}", flush=True)

    gap = max(abs(ours[0] - theirs[0]) for ours, theirs in rows)
    same = sum(ours[1] == theirs[1] for ours, theirs in rows)
    times = [1e3 * median(row[side][2] for row in rows) for side in range(2)]
    print(f"Losses differ by at most {gap:.4f}, and {same} of {len(rows)} scales are equal.")
    print(
        f"Unscaling, clipping and updating take {times[0]:.1f} ms with fuselet, {times[1]:.1f} ms with torch."
    )


if __name__ == "__main__":
    main()
