"""Runs a model in transformers and in mnmt, and compares the two."""

import torch
import transformers

from mnmt.data.text import read_lines
from mnmt.data.vocabulary import Vocabulary
from mnmt.model.folder import Model
from mnmt.training.batch import BatchText
from mnmt.training.chosen import Methods
from mnmt.training.examples import Example
from mnmt.training.stage import Stage
from oracle import assert_near

ODD = ["Ｆｕｌｌ ﬁne½  two spaces", "unknown 龘龘 ☃ signs", "e\u0301 Ünï"]
SPACED = ["no\u00a0break\u3000wide\x85next\x1funit\ttab"]  # sentencepiece's rules take only some of these for spaces
#: What each tokenizer calls German and English.
CODES = {
    "MBartTokenizer": {"de": "de_DE", "en": "en_XX"},
    "MBart50Tokenizer": {"de": "de_DE", "en": "en_XX"},
    "NllbTokenizer": {"de": "deu_Latn", "en": "eng_Latn"},
    "M2M100Tokenizer": {"de": "de", "en": "en"},
}


class Theirs:
    """A checkpoint in transformers, used as its documentation says to translate into English."""

    def __init__(self, folder):
        self.model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.codes = CODES.get(type(self.tokenizer).__name__)

    def batch(self, sources, targets=None, source="de"):
        if self.codes:
            self.tokenizer.tgt_lang = self.codes["en"]
            self.tokenizer.src_lang = self.codes[source]
        else:
            tag = "".join(code for code in self.tokenizer.supported_language_codes if code.startswith(">>en"))
            sources = [f"{tag} {line}" for line in sources]
        return self.tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")

    def logits(self, sources, targets, source="de"):
        """At the tokens of `y </s>`, and those tokens."""
        batch = self.batch(sources, targets, source)
        counted = batch.labels != self.tokenizer.pad_token_id
        if self.codes:
            counted &= batch.labels != self.english_tag()
        return self.model(**batch).logits[counted], batch.labels[counted]

    def english_tag(self):
        code = self.codes["en"]
        return self.tokenizer.convert_tokens_to_ids("__en__" if code == "en" else code)

    def greedy(self, line, longest, **options):
        """With mnmt's limit on the length, and its rule that a translation is never empty."""
        batch = self.batch([line])
        limit = min(3 * len(self.tokenizer.tokenize(line)) + 10, longest)
        start = [self.model.config.decoder_start_token_id]
        if self.codes:
            start = [] if type(self.tokenizer) is transformers.MBartTokenizer else [self.tokenizer.eos_token_id]
            start.append(self.english_tag())
        options |= {"decoder_input_ids": torch.tensor([start]), "decoder_start_token_id": start[0]}
        (output,) = self.model.generate(
            **batch, num_beams=1, min_new_tokens=1, max_new_tokens=limit, forced_eos_token_id=None, **options
        )
        return " ".join(self.tokenizer.decode(output[len(start) :], skip_special_tokens=True).split())


def german_and_english(corpus):
    """German lines, and their English."""
    return [list(read_lines(corpus / f"test.{language}"))[:6] + ODD for language in ("de", "en")]


def source_tag(vocabulary, language):
    return vocabulary.tag(language if vocabulary.knows(language) else "en")


def our_batch(model, sources, targets, stage):
    vocabulary = model.vocabulary
    pairs = zip(vocabulary.encode(sources), vocabulary.encode(targets, target=True), strict=True)
    examples = [Example(source_tag(vocabulary, "de"), vocabulary.tag("en"), x, y) for x, y in pairs]
    passes = BatchText(examples, Methods(stage).translating, model.card.model.tags)
    return passes.batch(passes.least_shape(0), normalizer=1)


def our_logits(folder, sources, targets):
    model = Model.load(folder)
    (group,) = our_batch(model, sources, targets, Stage()).joint_passes
    counted = group.target >= 0
    return model.network.logits(model.network(group.source, group.previous)[counted]), group.target[counted]


def assert_same_logits(folder, theirs, sources, targets, order=None):
    """`order` has our row for each of their ids."""
    order = torch.tensor(order or Vocabulary.load(folder).their_order())
    ours, target = our_logits(folder, sources, targets)
    wanted, labels = theirs.logits(sources, targets)
    assert target.tolist() == order[labels].tolist()
    assert_near(ours[:, order], wanted.double(), 1e-5)


def assert_same_model(first, second):
    assert first.card == second.card
    assert first.vocabulary.pieces == second.vocabulary.pieces
    assert first.vocabulary.languages == second.vocabulary.languages
    assert first.vocabulary.never_output() == second.vocabulary.never_output()
    assert all(map(torch.equal, first.network.parameters(), second.network.parameters()))
