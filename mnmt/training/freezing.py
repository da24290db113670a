"""The parts of a network that a stage can freeze."""

from typing import Literal

Part = Literal["embedding", "encoder", "decoder"]


def part_of(parameter: str) -> Part:
    """By its name in the network. A stack has its positions and its last norm, and the embedding the output's bias."""
    if parameter.startswith("encoder"):
        return "encoder"
    if parameter.startswith("decoder"):
        return "decoder"
    return "embedding"
