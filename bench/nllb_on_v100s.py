"""Prints which sizes of NLLB can be fine-tuned on V100s, by the estimate that the trainer makes before a stage."""

import torch

from mnmt.support.tables import Table
from mnmt.training.capacity import cheapest_fit
from mnmt.training.chosen import Methods
from mnmt.training.footprint import Job, Machine, footprint
from mnmt.training.stage import Stage
from translation import Size, nllb

CARDS = {16: 15.77, 32: 31.73}  # GiB, as torch reports them
TRIMMED = 32_000
SIZES = {
    "600M": nllb(),
    "1.3B": nllb(24, ffn=8192),
    "1.3B, trimmed": nllb(24, ffn=8192, vocab=TRIMMED),
    "3.3B": nllb(24, width=2048, ffn=8192),
    "3.3B, trimmed": nllb(24, width=2048, ffn=8192, vocab=TRIMMED),
}


def verdict(size: Size, machine: Machine) -> str:
    """The GiB that a card needs, and any settings that it needs for that."""
    default = Stage()
    passes = Methods(default).passes

    def job(stage: Stage) -> Job:
        return Job(size.settings, size.vocab, stage, passes, torch.float16, translates=True)

    stage = cheapest_fit(job(default), machine)
    if stage is None:
        return "no"
    words = [f"{footprint(job(stage), machine).total / 2**30:.1f}"]
    words += [f"batches of {stage.batch_tokens:,}"] * (stage.batch_tokens != default.batch_tokens)
    return ", ".join(words + ["recomputing"] * stage.recompute)


machines = {
    f"{count} × {name} GB": Machine("cuda", int(gib * 2**30), count)
    for name, gib in CARDS.items()
    for count in (1, 4, 8)
}
rows = [{"NLLB": name} | {key: verdict(size, each) for key, each in machines.items()} for name, size in SIZES.items()]
print(Table.from_dicts("", rows).markdown())
