"""Each kernel against float64, on a small input. A check gives the kernel's name, or raises.

A check that needs the C++ module imports it itself, so that the doctor can report a module that does not load.
"""

import copy
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mnmt import losses
from mnmt_kernels.add_norm import check as add_norm_check
from mnmt_kernels.attention import check as attention_check
from mnmt_kernels.checks import CPU, TOLERANCE, as_leaf, compare

_LOSS_SCALE = 1024  # lifts float16 gradients out of the subnormals
_FLOAT32_TOLERANCE = 1e-6
_DECODER_TOLERANCE = 1e-5  # of float32 through several layers


def check_losses(device: torch.device, backend: str, dtypes: Sequence[torch.dtype]) -> str:
    """CrossConST and its gradients, from logits and from hidden states."""
    rows = 12
    width = 32
    vocab = 5003  # unaligned rows, of more than one block
    target = torch.randint(vocab, (rows,))
    target[3] = -100  # ignored

    def run(loss: Callable[..., Tensor], leaves: list[Tensor], backend: str) -> list[Tensor]:
        value = loss(*leaves, target.to(leaves[0].device), label_smoothing=0.1, backend=backend)
        gradients = torch.autograd.grad(value * _LOSS_SCALE, leaves)
        return [value, *gradients]

    def check(loss: Callable[..., Tensor], inputs: list[Tensor], dtype: torch.dtype, roundings: int) -> None:
        rounded = [x.to(dtype) for x in inputs]
        actual = run(loss, [as_leaf(x, device, dtype) for x in rounded], backend)
        wanted = run(loss, [as_leaf(x, CPU, torch.float64) for x in rounded], "torch")
        compare(f"{loss.__name__} in {dtype}", actual, wanted, roundings * TOLERANCE[dtype])

    for dtype in dtypes:
        logits = 3 * torch.randn(rows, vocab)
        paired_logits = 3 * torch.randn(rows, vocab)
        hidden, paired_hidden = torch.randn(2, rows, width)
        weight = torch.randn(vocab, width) / 4
        check(losses.crossconst_loss, [logits, paired_logits], dtype, roundings=1)
        # The linear loss also rounds its logits and their gradient.
        check(losses.linear_crossconst_loss, [hidden, paired_hidden, weight], dtype, roundings=2)
    return "losses"


def check_mining(device: torch.device) -> str:
    """Each row's nearest neighbours, both ways. Few rows take float32 tiles, and many the rounded ones."""
    from mnmt.mining import two_way_top_k

    k = 4
    for rows in (70, 3000):
        x = torch.randn(rows, 48) + 0.3  # like real embeddings, they share a direction
        y = torch.randn(rows + 5, 48) + 0.3
        cosines = F.normalize(x.double()) @ F.normalize(y.double()).T
        of_x, of_y = two_way_top_k(x, y, k=k, device=device, progress=False)
        for found, table in ((of_x, cosines), (of_y, cosines.T)):
            best = table.topk(k).values
            at_found = table.gather(1, found.index)
            compare("mining", [found.cosine, at_found], [best, best], _FLOAT32_TOLERANCE)
    return "mining"


def check_attention(device: torch.device, backend: str, dtypes: Sequence[torch.dtype]) -> str:
    """Attention over packed sentences, and its gradients."""
    for dtype in dtypes:
        attention_check.check_attention(backend, device, dtype, heads=2, width=128)
    return "attention"


def check_add_norm(device: torch.device, backend: str, dtypes: Sequence[torch.dtype]) -> str:
    """The residual and the layer norm, and their gradients: pre-norm in bfloat16, and otherwise post-norm."""
    for dtype in dtypes:
        add_norm_check.check_add_norm(backend, device, dtype, width=512, post_norm=dtype != torch.bfloat16)
    return "add_norm"


def check_products() -> str:
    """The CPU's matrix product, with the transposed operand of a linear layer and that of its weight's gradient."""
    from mnmt_kernels.matmul.op import product

    as_in_the_forward = (torch.randn(70, 300), torch.randn(50, 300).T)
    as_in_the_backward = (torch.randn(300, 70).T, torch.randn(300, 50))
    for left, right in (as_in_the_forward, as_in_the_backward):
        actual = product(left, right, None, False)  # no bias, and no ReLU
        compare("a product", [actual], [left.double() @ right.double()], _FLOAT32_TOLERANCE)
    return "products"


def check_beam() -> str:
    """Beam search's best tokens of each row, with column 0 kept apart from them."""
    from mnmt_kernels.best.op import best_of_rows

    logits = 3 * torch.randn(6, 1001)
    found = best_of_rows(logits, k=5, apart=0)
    log_p = logits.double().log_softmax(1)
    best = log_p[:, 1:].topk(5).values
    actual = [found.values, log_p.gather(1, found.columns), found.at_apart]
    compare("beam search's top k", actual, [best, best, log_p[:, 0]], _FLOAT32_TOLERANCE)
    return "beam"


def check_decoder() -> str:
    """The CPU's decoder: a greedy search and its scores by a small random network, and the product in int8."""
    from mnmt.data.vocabulary import EOS
    from mnmt.decoding.native import native_engine
    from mnmt.model.packing import Packed
    from mnmt.model.transformer import ModelSettings, Transformer
    from mnmt_kernels.decode import cpu, int8
    from mnmt_kernels.decode.problem import Batch, Rules

    vocab = 301
    settings = ModelSettings(width=80, heads=2, ffn=100, encoder_layers=1, decoder_layers=2)
    network = Transformer(settings, vocab, 40).eval().requires_grad_(False)
    network.decoder_norm.get_parameter("weight").normal_()  # or tied embeddings would only repeat the last token
    source = [*torch.randint(EOS + 1, vocab, (20,)).tolist(), EOS]
    batch = Batch(sources=[source], prefix=[EOS], banned=[])
    engine = native_engine(network, int8=False)
    (found,) = engine.search(batch, Rules(EOS, beam=1), limits=[20], keys=[0])
    (best,) = found.hypotheses
    target = [*best.tokens, EOS]
    (scored,) = engine.score(batch, [target])

    exact = copy.deepcopy(network).double()
    states = exact(Packed.of([source], CPU), Packed.of([[EOS, *best.tokens]], CPU))
    log_p = exact.logits(states).log_softmax(1)  # [target, vocab]
    of_target = log_p[range(len(target)), target]
    log_p[:, EOS] = -torch.inf  # the search may not end at once, and must end at the limit
    actual = [torch.tensor(scored), torch.tensor(best.log_prob), of_target[:-1]]
    wanted = [of_target, of_target.sum(), log_p[:-1].amax(1)]
    compare("the decoder", actual, wanted, _DECODER_TOLERANCE)

    x = int8.rounded_inputs(torch.randn(7, 100))  # on their levels, so that no rounding moves one to the next
    weight = torch.randint(-60, 61, (50, 100)).float()
    weight[:, :2] = torch.tensor([127, 0])  # which makes each row's unit 1
    product = cpu.linear(x, weight, None, int8=True)
    compare("a product in int8", [product], [x.double() @ weight.double().T], _DECODER_TOLERANCE)
    return "decoder"
