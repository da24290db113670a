"""The result of mining."""

import dataclasses

from torch import Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Pairs:
    """Row `src[i]` of x and row `tgt[i]` of y have the margin `score[i]`. Best first, and on the CPU."""

    src: Tensor
    tgt: Tensor
    score: Tensor

    def __len__(self) -> int:
        return len(self.score)


def take(pairs: Pairs, which: Tensor | slice) -> Pairs:
    """The pairs that a mask, some indices or a slice choose."""
    return Pairs(src=pairs.src[which], tgt=pairs.tgt[which], score=pairs.score[which])
