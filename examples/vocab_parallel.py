"""Fine-tunes distilgpt2's input embedding with its rows sharded over CPU processes, and checks the result.

    pip install transformers
    torchrun --nproc-per-node 3 --master-addr 127.0.0.1 examples/vocab_parallel.py

Every rank reads the same text: Python's language reference, or `--text FILE`. Then the first rank trains
the same model alone, with `nn.Embedding`, and the run fails unless the losses and the tables agree.
"""

import argparse
import copy
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

from fuselet.nn import VocabParallelEmbedding

LENGTH, BATCH = 64, 2


def train(model, table, batches):
    """Trains `table` as the model's input embedding. The rest, with the output layer, stays as it is."""
    model.set_input_embeddings(table.requires_grad_())
    optimizer, losses = torch.optim.SGD(table.parameters(), lr=0.05, momentum=0.9), []
    for ids in batches:
        optimizer.zero_grad()
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="a file to train on")
    parser.add_argument("--batches", type=int, default=3, help="how many batches of the text to use")
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()

    text = options.text.read_text(encoding="utf-8") if options.text else topics["execmodel"] + topics["types"]
    wanted = options.batches * BATCH * LENGTH
    tokens = AutoTokenizer.from_pretrained(options.model)(text, truncation=True, max_length=wanted).input_ids
    if len(tokens) < wanted:
        parser.error(f"the text has {len(tokens)} tokens but {options.batches} batches take {wanted}")
    batches = [*torch.tensor(tokens).view(-1, BATCH, LENGTH)] * options.epochs
    model = AutoModelForCausalLM.from_pretrained(options.model).eval().requires_grad_(False)
    pretrained = model.get_input_embeddings()

    dist.init_process_group("gloo")
    rank, table = dist.get_rank(), VocabParallelEmbedding.from_embedding(pretrained)
    print(f"rank {rank} holds rows {table.vocab_start_index} to {table.vocab_end_index}", flush=True)
    losses = train(model, table, batches)
    with torch.no_grad():
        trained = table(torch.arange(table.num_embeddings))  # the whole table, on every rank
    dist.destroy_process_group()

    if rank == 0:
        alone = copy.deepcopy(pretrained)
        expected = train(model, alone, batches)
        for step, (loss, other) in enumerate(zip(losses, expected)):
            print(f"step {step}: loss {loss:.6f} sharded, {other:.6f} in one process")
        moved, apart = ((trained - other.weight.detach()).abs().max() for other in (pretrained, alone))
        print(f"training moved the table by up to {moved:.3g}; the two runs differ by up to {apart:.3g}")
        torch.testing.assert_close(torch.tensor(losses), torch.tensor(expected))
        torch.testing.assert_close(trained, alone.weight)


if __name__ == "__main__":
    main()
