"""Trains a LoRA adapter for SmolLM2 twice: with `fuselet.patch` and `fuselet.optim.AdamW`, and without."""

import copy
from statistics import median

import torch

import fuselet
import smollm


def main():
    options = smollm.parse_arguments(__doc__)
    model, tokenizer = smollm.load(options)
    model = smollm.with_lora(model)
    patched = copy.deepcopy(model)
    fuselet.patch(patched)

    batches, _ = smollm.batches(tokenizer, options)
    ours = smollm.train(patched, fuselet.optim.AdamW, batches)
    theirs = smollm.train(model, torch.optim.AdamW, batches)
    print("step   loss: fuselet    torch")
    rows = []
    for step, ((loss, seconds), (their_loss, their_seconds)) in enumerate(zip(ours, theirs)):
        print(f"{step:4} {loss:15.4f} {their_loss:8.4f}", flush=True)
        rows.append((abs(loss - their_loss), seconds * 1e3, their_seconds * 1e3))
    gaps, times, their_times = zip(*rows)
    print(f"Losses differ by at most {max(gaps):.4f}.")
    print(f"A step takes {median(times):.0f} ms with fuselet, {median(their_times):.0f} ms with torch.")


if __name__ == "__main__":
    main()
