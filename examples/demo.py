"""Trains a LoRA adapter for SmolLM2 on the spot, and generates with it before and after `fuselet.patch`."""

import copy
from functools import partial

import fuselet
import smollm


def main():
    options = smollm.parse_arguments(__doc__)
    model, tokenizer = smollm.load(options)
    model = smollm.with_lora(model)
    print("Training a rank-8 adapter on Python's language reference. Loss:", end="", flush=True)
    for loss, _ in smollm.train(model, fuselet.optim.AdamW, tokenizer, options):
        print(f" {loss:.2f}", end="", flush=True)
    print()

    patched = copy.deepcopy(model)
    report = fuselet.patch(patched)
    before, after = (partial(smollm.generate, m, tokenizer, options) for m in (model, patched))
    smollm.compare(before, after, tokenizer, options)
    print(f"\n{report}")


if __name__ == "__main__":
    main()
