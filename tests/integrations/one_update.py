"""Takes one SGD step of size 1 with the Trainer, and checks it against the gradient of one large batch.

test_transformers.py calls it, and also runs it under torchrun.
"""

import sys

import torch
from small_models import collate, flat, gradient, make_examples, make_model, textbook, trainable
from transformers import Seq2SeqTrainingArguments

from mnmt.integrations.transformers import CrossConSTTrainer


def make_trainer(folder, model, examples, **arguments):
    arguments = Seq2SeqTrainingArguments(
        folder, use_cpu=True, report_to=[], disable_tqdm=True, save_strategy="no", max_steps=1, logging_steps=1,
        optim="sgd",
        learning_rate=1.0, lr_scheduler_type="constant", max_grad_norm=0, **arguments,
    )  # fmt: skip
    return CrossConSTTrainer(model, arguments, collate, examples, examples, alpha=0.7)


def check_one_update(folder, family, batch_size, accumulation, **arguments):
    model, examples = make_model(family), make_examples(family, 8)
    loss = textbook(model, family, examples, alpha=0.7, label_smoothing=0.1)
    wanted, before = gradient(model, loss), flat(trainable(model))
    with torch.no_grad():
        plain_ce = torch.stack([textbook(model, family, [example], alpha=0) for example in examples]).mean()

    evaluator = make_trainer(
        folder, make_model(family), examples, per_device_eval_batch_size=1, label_smoothing_factor=0.1, **arguments
    )
    torch.testing.assert_close(evaluator.evaluate()["eval_loss"], plain_ce.item(), rtol=1e-5, atol=0)

    trainer = make_trainer(
        folder, model, examples, per_device_train_batch_size=batch_size, gradient_accumulation_steps=accumulation,
        label_smoothing_factor=0.1, **arguments,
    )  # fmt: skip
    torch.testing.assert_close(trainer.train().training_loss, loss.item(), rtol=1e-5, atol=0)
    assert (before - flat(trainable(model)) - wanted).norm() < 2e-5 * wanted.norm()
    return trainer


if __name__ == "__main__":
    for family, find_unused in (("mbart-50", True), ("t5-v1.1", True), ("t5", False)):
        trainer = check_one_update(
            sys.argv[1], family, 2, 2, ddp_backend="gloo", ddp_find_unused_parameters=find_unused
        )
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    print(f"checked on {trainer.args.world_size} processes")
