"""fairseq imports this folder as a top-level package, which registers `--criterion mnmt_crossconst`."""

import dataclasses
import math
from typing import Any

import torch
from fairseq import metrics, utils
from fairseq.criterions import register_criterion
from fairseq.criterions.label_smoothed_cross_entropy import (
    LabelSmoothedCrossEntropyCriterion,
    LabelSmoothedCrossEntropyCriterionConfig,
)
from fairseq.models.transformer import TransformerModel, TransformerModelBase
from fairseq.tasks.multilingual_translation import MultilingualTranslationTask
from omegaconf import II
from torch import Tensor, nn

from mnmt import losses


@dataclasses.dataclass
class CrossConSTConfig(LabelSmoothedCrossEntropyCriterionConfig):
    alpha: float = dataclasses.field(default=0.25, metadata={"help": "weight of the KL term; 0 skips the copy"})
    source_tag_size: int = dataclasses.field(
        default=1, metadata={"help": "how many leading source tokens name the target language; the copy keeps them"}
    )
    ddp_backend: str = II("distributed_training.ddp_backend")
    find_unused_parameters: bool = II("distributed_training.find_unused_parameters")


@register_criterion("mnmt_crossconst", dataclass=CrossConSTConfig)
class CrossConSTCriterion(LabelSmoothedCrossEntropyCriterion):
    """`label_smoothed_cross_entropy`, plus alpha·KL(translation ‖ copy) while training."""

    def __init__(self, task: Any, cfg: CrossConSTConfig) -> None:
        super().__init__(task, cfg.sentence_avg, cfg.label_smoothing, cfg.ignore_prefix_size, cfg.report_accuracy)
        if cfg.alpha < 0 or cfg.source_tag_size < 0:
            raise ValueError(f"--alpha {cfg.alpha} and --source-tag-size {cfg.source_tag_size} must not be negative")
        if cfg.alpha and task.source_dictionary != task.target_dictionary:
            raise ValueError("CrossConST feeds the target to the encoder: preprocess with --joined-dictionary")
        settings = getattr(task, "args", None)
        if cfg.alpha and cfg.source_tag_size and getattr(settings, "encoder_langtok", "tgt") != "tgt":
            raise ValueError(
                f"with --encoder-langtok {getattr(settings, 'encoder_langtok', None)} the source does not begin with "
                "the target's language: use --encoder-langtok tgt, or --source-tag-size 0"
            )
        tag_is_last = isinstance(task, MultilingualTranslationTask) or getattr(
            settings, "lang_tok_replacing_bos_eos", False
        )
        if cfg.alpha and cfg.source_tag_size and tag_is_last:
            raise ValueError(
                "this task puts its tag in place of the source's </s>, and the copy needs it in front: use "
                "--task translation_multi_simple_epoch without --lang-tok-replacing-bos-eos"
            )
        self.alpha, self.tag_size = cfg.alpha, cfg.source_tag_size
        # These wrappers do not let the output layer's weight be used outside the model's forward.
        self.weight_is_at_hand = cfg.ddp_backend != "fully_sharded" and not cfg.find_unused_parameters

    def forward(self, model: Any, sample: dict[str, Any], reduce: bool = True) -> tuple[Tensor, int, dict[str, Any]]:
        if getattr(getattr(model, "decoder", None), "adaptive_softmax", None) is not None:
            raise ValueError("mnmt_crossconst needs logits over the whole vocabulary; adaptive softmax gives none")
        paired = bool(self.alpha) and model.training
        net_input, unsort = self._both_passes(sample) if paired else (sample["net_input"], None)
        head = _plain_output_layer(model) if self.weight_is_at_hand else None
        output = model(**net_input, **({"features_only": True} if head else {}))
        states = output[0][unsort].chunk(2) if paired else (output[0],)
        target = model.get_targets(sample, output).clone()
        target[:, : self.ignore_prefix_size] = self.padding_idx

        options: dict[str, Any] = {
            "label_smoothing": self.eps,
            "smoothing": "fairseq",
            "ignore_index": self.padding_idx,
            "reduction": "sum" if reduce else "none",
            "return_stats": True,
            **({"alpha": self.alpha} if paired else {}),
        }
        function: Any
        if head:
            function = losses.linear_crossconst_loss if paired else losses.linear_cross_entropy
            loss, stats = function(*states, head.weight, target, bias=head.bias, **options)
        else:
            function = losses.crossconst_loss if paired else losses.cross_entropy
            loss, stats = function(*states, target, **options)

        sample_size = len(target) if self.sentence_avg else sample["ntokens"]
        log = {
            "loss": loss.detach().sum(),
            "nll_loss": stats.nll,
            "ntokens": sample["ntokens"],
            "nsentences": len(target),
            "sample_size": sample_size,
        }
        if paired:
            log["kl_loss"] = stats.kl
        if self.report_accuracy:
            log |= {"n_correct": utils.item(stats.correct), "total": utils.item(stats.tokens)}
        return loss if reduce else loss[:, self.ignore_prefix_size :].reshape(-1, 1), sample_size, log

    def _both_passes(self, sample: dict[str, Any]) -> tuple[dict[str, Tensor], Tensor]:
        """The batch twice over: with its sources, then with `<tag> y </s>`.

        Its rows are sorted by length, as recurrent encoders demand; the second result puts them back in order.
        """
        net_input, pad = sample["net_input"], self.padding_idx
        if unknown := set(net_input) - {"src_tokens", "src_lengths", "prev_output_tokens"}:
            raise ValueError(f"mnmt_crossconst cannot build the copy's {', '.join(sorted(unknown))}")
        source = _pack(net_input["src_tokens"], pad, left=False)
        # With a tag from the source, a prefix of the target would name the language twice.
        target = sample["target"][:, self.ignore_prefix_size if self.tag_size else 0 :]
        copy = torch.cat([source[:, : self.tag_size], target], 1)
        length = max(source.shape[1], copy.shape[1])
        both = torch.cat([nn.functional.pad(x, (0, length - x.shape[1]), value=pad) for x in (source, copy)])
        settings = getattr(self.task, "args", None) or self.task.cfg
        lengths, order = (both != pad).sum(1).sort(descending=True, stable=True)
        return {
            "src_tokens": _pack(both[order], pad, left=utils.eval_bool(getattr(settings, "left_pad_source", True))),
            "src_lengths": lengths,
            "prev_output_tokens": net_input["prev_output_tokens"].repeat(2, 1)[order],
        }, order.argsort()

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[dict[str, Any]]) -> None:
        super().reduce_metrics(logging_outputs)
        if any("kl_loss" in log for log in logging_outputs):
            kl, tokens = (sum(log.get(key, 0) for log in logging_outputs) for key in ("kl_loss", "ntokens"))
            metrics.log_scalar("kl_loss", kl / tokens / math.log(2), tokens, round=3)


def _pack(tokens: Tensor, pad: int, left: bool) -> Tensor:
    """Moves each row's padding to its left or right end."""
    return tokens.gather(1, ((tokens != pad) == left).to(torch.int8).argsort(dim=1, stable=True))


def _plain_output_layer(model: Any) -> nn.Linear | None:
    """The layer that alone turns features into logits, if this is fairseq's own Transformer."""
    while "module" in model._modules:  # data-parallel wrappers
        model = model._modules["module"]
    if type(model) not in (TransformerModel, TransformerModelBase):
        return None
    head = model.decoder.output_projection
    return head if type(head) is nn.Linear and not head._forward_pre_hooks and not head._forward_hooks else None
