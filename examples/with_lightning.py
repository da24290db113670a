"""CrossConST in a LightningModule, on a toy task."""

import lightning
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from mnmt.losses import linear_cross_entropy, linear_crossconst_loss
from toy import PAD, Translator, make_dataset


class CrossConSTModule(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = Translator()

    def training_step(self, batch: list[Tensor]) -> Tensor:
        source, copy, target = batch
        hidden, copy_hidden = self.model(torch.cat([source, copy]), target.repeat(2, 1)).chunk(2)
        loss, stats = linear_crossconst_loss(
            hidden,
            copy_hidden,
            self.model.embedding.weight,
            target,
            label_smoothing=0.1,
            ignore_index=PAD,
            return_stats=True,
        )
        self.log_dict({"loss": loss, "kl": stats.kl / stats.tokens})
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        source, _, target = batch
        loss = linear_cross_entropy(self.model(source, target), self.model.embedding.weight, target, ignore_index=PAD)
        self.log("validation", loss, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=5e-3)


def main() -> None:
    torch.manual_seed(0)
    train, validation = (DataLoader(part, 32) for part in torch.utils.data.random_split(make_dataset(), [0.9, 0.1]))
    module = CrossConSTModule()
    trainer = lightning.Trainer(max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    (before,) = trainer.validate(module, validation, verbose=False)
    trainer.fit(module, train)
    (after,) = trainer.validate(module, validation, verbose=False)
    print(f"loss {before['validation']:.3f} before, loss {after['validation']:.3f} after")


if __name__ == "__main__":
    main()
