"""CrossConST with Accelerate, on a toy task, with gradient accumulation. `accelerate launch` runs it on many GPUs."""

import contextlib
import itertools

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.utils.data import DataLoader

from mnmt.losses import linear_crossconst_loss
from toy import PAD, Translator, make_dataset

ACCUMULATION = 2


class TranslatorWithLoss(Translator):
    """The loss uses a parameter, so it belongs inside the forward that DDP and autocast wrap."""

    def forward(self, source: Tensor, copy: Tensor, target: Tensor, tokens: Tensor) -> Tensor:
        hidden, copy_hidden = super().forward(torch.cat([source, copy]), target.repeat(2, 1)).chunk(2)
        return linear_crossconst_loss(
            hidden, copy_hidden, self.embedding.weight, target, label_smoothing=0.1, ignore_index=PAD, normalizer=tokens
        )


def main() -> None:
    torch.manual_seed(0)
    accelerator = Accelerator()
    model = TranslatorWithLoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(make_dataset(), 16))

    batches, step = iter(loader), 0
    while update := list(itertools.islice(batches, ACCUMULATION)):
        # DDP averages the processes' gradients, so each divides by the mean of their token counts.
        tokens = accelerator.gather(sum((target != PAD).sum() for *_, target in update)).float().mean()
        total = torch.zeros((), device=accelerator.device)
        for batch in update:
            with contextlib.nullcontext() if batch is update[-1] else accelerator.no_sync(model):
                loss = model(*batch, tokens)
                accelerator.backward(loss)
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0:
            accelerator.print(f"step {step} loss {accelerator.reduce(total, 'mean'):.3f}")
        step += 1
    accelerator.end_training()


if __name__ == "__main__":
    main()
