"""Trains a small language model with a loss of one's own, fused and plain. The fused one holds no logits."""

import argparse
import copy
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import fuselet

VOCABULARY, WIDTH, CONTEXT = 16384, 32, 4


def focal_loss(hidden, head, labels):
    """Soft-capped, weighted towards the hard tokens, and with a z-loss."""
    logits = 30 * (F.linear(hidden, head).float() / 30).tanh()
    total = logits.logsumexp(-1)
    log_p = logits.gather(-1, labels[:, None]).squeeze(-1) - total
    return (1e-4 * total.square() - (1 - log_p.exp()).square() * log_p).mean()


def train(model, loss_of, windows, steps):
    body, head = model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for _ in range(steps):
        start = time.perf_counter()
        loss = loss_of(body(windows[:, :-1]), head.weight, windows[:, -1])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item(), (time.perf_counter() - start) * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()

    text = torch.tensor(list(Path(__file__).read_bytes()), device=options.device) % 128
    windows = (text[:-1:2] * 128 + text[1::2]).unfold(0, CONTEXT + 1, 1)  # a token is two characters
    body = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.Flatten(), nn.Linear(CONTEXT * WIDTH, WIDTH))
    model = nn.ModuleList([body, nn.Linear(WIDTH, VOCABULARY, bias=False)]).to(options.device)
    ours = train(copy.deepcopy(model), fuselet.fuse(focal_loss, strict=True), windows, options.steps)
    theirs = train(model, focal_loss, windows, options.steps)
    print("step   loss: fuselet    torch    ms: fuselet  torch")
    for step, ((loss, ms), (their_loss, their_ms)) in enumerate(zip(ours, theirs)):
        print(f"{step:4} {loss:15.4f} {their_loss:8.4f} {ms:14.0f} {their_ms:6.0f}")


if __name__ == "__main__":
    main()
