"""Generates text with SmolLM2, as it is and on fuselet's kernels."""

import copy
from contextlib import ExitStack
from functools import partial
from unittest import mock

from transformers.models.llama import modeling_llama

import fuselet
import smollm


def by_hand(model, generate):
    """transformers' own norm, rotary and activation code, unchanged, wrapped in `fuse`."""
    rotary = modeling_llama.apply_rotary_pos_emb
    activation = type(model.model.layers[0].mlp.act_fn)
    places = [
        (modeling_llama.LlamaRMSNorm, "forward", modeling_llama.LlamaRMSNorm.forward),
        (modeling_llama, "apply_rotary_pos_emb", getattr(rotary, "forward", rotary)),
        (activation, "forward", activation.forward),
    ]
    replacements = [(owner, name, fuselet.fuse(code, strict=True)) for owner, name, code in places]

    def fused(**options):
        with ExitStack() as stack:
            for replacement in replacements:
                stack.enter_context(mock.patch.object(*replacement))
            return generate(model, **options)

    return fused


def by_patch(model, generate):
    patched = copy.deepcopy(model)
    fuselet.patch(patched)
    return partial(generate, patched)


def main():
    def add_more(parser):
        parser.add_argument("--by-hand", action="store_true", help="use `fuse` rather than `patch`")

    options = smollm.parse_arguments(__doc__, add_more)
    model, tokenizer = smollm.load(options)
    generate = partial(smollm.generate, tokenizer=tokenizer, options=options)
    fused = (by_hand if options.by_hand else by_patch)(model, generate)
    smollm.compare(partial(generate, model), fused, tokenizer, options)


if __name__ == "__main__":
    main()
