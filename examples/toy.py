"""A toy task and a small Transformer for the Lightning and Accelerate examples.

A sentence is a few numbers, and each of three "languages" spells them with its own tokens.
"""

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

PAD, EOS, FIRST_TAG, FIRST_WORD = 0, 1, 2, 5
LANGUAGES, NUMBERS, LONGEST = 3, 10, 6
VOCAB = FIRST_WORD + LANGUAGES * NUMBERS


def make_dataset(size: int = 4096) -> TensorDataset:
    """Rows of (`<tag> x </s>`, `<tag> y </s>`, `y </s>`), padded on the right."""
    generator = torch.Generator().manual_seed(0)
    numbers = torch.randint(NUMBERS, (size, LONGEST + 1), generator=generator)
    length = torch.randint(2, LONGEST + 1, (size, 1), generator=generator)
    languages = torch.randint(LANGUAGES, (2, size, 1), generator=generator)
    place = torch.arange(LONGEST + 1)
    x, y = torch.where(
        place < length, FIRST_WORD + languages * NUMBERS + numbers, torch.where(place == length, EOS, PAD)
    )
    tag = FIRST_TAG + languages[1]
    return TensorDataset(torch.cat([tag, x], 1), torch.cat([tag, y], 1), y)


class Translator(nn.Module):
    """Returns the decoder's hidden states. The output layer is `embedding.weight`."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, width)
        self.positions = nn.Parameter(torch.randn(LONGEST + 2, width) / 4)
        self.transformer = nn.Transformer(width, 2, 1, 1, 2 * width, dropout=0.1, batch_first=True)
        nn.init.normal_(self.embedding.weight, std=0.25)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        previous = nn.functional.pad(target[:, :-1], (1, 0), value=EOS)
        return self.transformer(
            self.embedding(source) + self.positions[: source.shape[1]],
            self.embedding(previous) + self.positions[: previous.shape[1]],
            tgt_mask=nn.Transformer.generate_square_subsequent_mask(previous.shape[1], source.device),
            src_key_padding_mask=source == PAD,
            memory_key_padding_mask=source == PAD,
        )
