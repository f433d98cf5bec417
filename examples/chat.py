"""A chat with SmolLM2 that streams its answers. Each turn continues from the last one's cache."""

import time

import torch
from transformers import TextStreamer

import fuselet
import smollm


def questions():
    try:
        while question := input("\n> "):
            yield question
    except EOFError:
        print()


def main():
    options = smollm.parse_arguments(
        __doc__, lambda parser: parser.set_defaults(tokens=200, dtype="bfloat16")
    )
    model, tokenizer = smollm.load(options)
    fuselet.patch(model)
    print("An empty line ends the chat.")
    chat, state, known = [], {}, []
    for question in questions():
        chat.append({"role": "user", "content": question})
        ids = tokenizer.encode(
            tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        )
        prompt, start = torch.tensor([ids], device=options.device), time.perf_counter()
        result = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=options.tokens,
            do_sample=True,
            temperature=0.6,
            top_p=0.9,
            streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
            return_dict_in_generate=True,
            # An answer's text does not always come back as the same tokens.
            **(state if ids[: len(known)] == known else {}),
        )
        state = {name: value for name, value in result.items() if name != "sequences"}
        known, answer = result.sequences[0, :-1].tolist(), result.sequences[0, len(ids) :].tolist()
        print(f"({len(answer)} tokens in {time.perf_counter() - start:.2f} s)")
        chat.append({"role": "assistant", "content": tokenizer.decode(answer, skip_special_tokens=True)})


if __name__ == "__main__":
    main()
