"""Trains a LoRA adapter for SmolLM2 on the spot, and generates with it before and after `fuselet.patch`."""

import copy
from functools import partial

import fuselet
import smollm


def main():
    options = smollm.parse_arguments(__doc__)
    model, tokenizer = smollm.load(options)
    model = smollm.with_lora(model)
    batches, held_out = smollm.batches(tokenizer, options)
    print(f"Training a rank-8 adapter on Python's language reference, for {options.steps} steps.", flush=True)
    loss = smollm.loss_on(model, held_out)
    for _ in smollm.train(model, fuselet.optim.AdamW, batches):
        pass
    print(f"Loss on held-out passages: {loss:.2f} before, {smollm.loss_on(model, held_out):.2f} after")

    patched = copy.deepcopy(model)
    report = fuselet.patch(patched)
    before, after = (partial(smollm.generate, m, tokenizer, options) for m in (model, patched))
    smollm.compare(before, after, tokenizer, options)
    print(f"\n{report}")


if __name__ == "__main__":
    main()
