"""Counts the machine instructions of the Triton forward's loop, as compiled for sm_90, and prints them as JSON.

It needs no GPU. It replaces Triton's driver, so it takes a process of its own, with tests/kernels on PYTHONPATH.
"""

import functools
import json
import re

import torch
from triton_targets import CROSSCONST, Logits, compiled_by, cuobjdump, exercise_fused, exercise_logits

from mnmt_kernels.loss.terms import Terms, Work

LOSSES = {"cross_entropy": Terms(1, 0, 0, 0, 0.1), "crossconst_loss": CROSSCONST}
LOGITS_IN_A_LOAD = 8  # 16 bytes of bfloat16


def forward_loop(compiled):
    """The instructions from where the first backward branch over wide loads lands, up to that branch."""
    listing = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", cuobjdump(compiled, "-sass"))
    code = {int(address, 16): text for address, text in listing}
    for end, text in code.items():
        if branch := re.search(r"BRA .*0x([0-9a-f]+)", text):
            loop = [each for address, each in code.items() if int(branch[1], 16) <= address <= end]
            if any("LDG.E.128" in each for each in loop):
                return loop
    raise LookupError(f"{compiled.name} has no loop over wide loads")


def for_each_logit(is_linear, terms, stats):
    """With a pair, a logit of each side counts as one."""
    if is_linear:
        kernel, exercise = "loss_and_gradients", functools.partial(exercise_fused, torch.bfloat16, terms, stats)
    else:
        kernel, exercise = "summarize", functools.partial(exercise_logits, Logits(torch.bfloat16, terms, stats))
    (compiled,) = compiled_by(exercise, 90)[kernel]
    loop = forward_loop(compiled)
    loads = sum("LDG.E.128" in each for each in loop) / (2 if terms.paired else 1)
    return len(loop) / (loads * LOGITS_IN_A_LOAD)


if __name__ == "__main__":
    counts = {
        prefix + name: [for_each_logit(bool(prefix), terms, stats) for stats in (0, Work.STATS)]
        for prefix in ("", "linear_")
        for name, terms in LOSSES.items()
    }
    print(json.dumps(counts))
