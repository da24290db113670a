"""Fine-tunes T5 on Multi30k with CrossConST, in a plain PyTorch loop.

Run it once more with `--loss textbook`: from the same seed the losses agree, and only time and memory differ.
"""

import argparse
import functools
import random
import time
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from mnmt.losses import crossconst_loss
from multi30k import DATA_HELP, print_cost, read_pairs
from textbook import textbook_crossconst_loss

LOSSES = {"fused": functools.partial(crossconst_loss, inplace=True), "textbook": textbook_crossconst_loss}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=DATA_HELP)
    parser.add_argument("--loss", choices=LOSSES, default="fused")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch-size", type=int, default=16)
    arguments = parser.parse_args()

    pairs = read_pairs(arguments.data)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForSeq2SeqLM.from_pretrained(arguments.model).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    encode = functools.partial(tokenizer, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    random.seed(0)

    seconds = []
    for step in range(1, arguments.steps + 1):
        batch = random.sample(pairs, arguments.batch_size)
        source = encode([pair.prefix + pair.source for pair in batch]).to(device)
        copy = encode([pair.prefix + pair.target for pair in batch]).to(device)  # the target, as its own source
        target = encode([pair.target for pair in batch]).to(device)
        labels = target.input_ids.masked_fill(target.attention_mask == 0, -100)
        decoder = {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels), "use_cache": False}

        start = time.perf_counter()
        logits, copy_logits = model(**source, **decoder).logits, model(**copy, **decoder).logits
        loss = LOSSES[arguments.loss](logits, copy_logits, labels, alpha=0.25, label_smoothing=0.1)
        del logits, copy_logits
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step} loss {loss.item():.6f}", flush=True)
        seconds.append(time.perf_counter() - start)
    print_cost(seconds)


if __name__ == "__main__":
    main()
