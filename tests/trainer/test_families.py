"""Each family's import, and its way back, against transformers on small random checkpoints."""

import functools
import json
import shutil

import ctranslate2
import pytest
import sentencepiece
import torch
import transformers
from beside_transformers import (
    SPACED,
    Theirs,
    assert_same_logits,
    assert_same_model,
    german_and_english,
    our_batch,
    our_logits,
    source_tag,
)
from safetensors.torch import load_file, save_file
from small_checkpoints import NLLB_CODES, WRITERS, edit_json, learn
from typer.testing import CliRunner

import mnmt
from mnmt import MnmtError, Translator
from mnmt.cli.main import app
from mnmt.conversion.ctranslate import export
from mnmt.conversion.exporting import export_model
from mnmt.conversion.importing import import_model
from mnmt.conversion.names import short_names
from mnmt.criss.loop import run_criss
from mnmt.data.prepared import PreparedData
from mnmt.data.text import read_lines, write_lines
from mnmt.data.vocabulary import NO_TAG, Vocabulary
from mnmt.data.vocabulary_extras import model_proto, storable
from mnmt.mining.embedding.encoders import load_encoder
from mnmt.model.folder import Model
from mnmt.model.tags import decoder_prefix, tagged_source, tags_source
from mnmt.training.batch import BatchText
from mnmt.training.chosen import Methods
from mnmt.training.examples import Example
from mnmt.training.forward import forward, output_layer
from mnmt.training.recipe_file import parse_recipe
from mnmt.training.stage import Stage
from oracle import assert_near, textbook
from tiny import RECIPE, log

CPU = torch.device("cpu")
SHAPELESS = RECIPE[: RECIPE.index("[model]")] + RECIPE[RECIPE.index("[training]") :]
every_family = pytest.mark.parametrize("family", WRITERS)


@pytest.fixture(scope="module")
def made(corpus, tmp_path_factory):
    """Gives a family's checkpoint and its import, which are made when they are first asked for."""

    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp("family")
        (folder / "theirs").mkdir()
        WRITERS[family](corpus, folder / "theirs")
        import_model(str(folder / "theirs"), folder / "ours")
        return folder / "theirs", folder / "ours", Theirs(folder / "theirs")

    return make


@pytest.fixture
def checkpoint(made, family):
    return made(family)[0]


@pytest.fixture
def imported(made, family):
    return made(family)[1]


@pytest.fixture
def theirs(made, family):
    return made(family)[2]


@pytest.fixture
def copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "copy")


@pytest.fixture(scope="module")
def text(corpus):
    return german_and_english(corpus)


@every_family
def test_tokens_match(imported, theirs, text):
    model = Model.load(imported)
    vocabulary = model.vocabulary
    order = vocabulary.their_order()
    tags = source_tag(vocabulary, "de"), vocabulary.tag("en")
    for line, pieces in zip(text[0], vocabulary.encode(text[0]), strict=True):
        wanted = [order[token] for token in theirs.batch([line]).input_ids[0]]
        assert tagged_source(model.card.model.tags, pieces, *tags).tolist() == wanted
    assert vocabulary.pieces[vocabulary.mask] == (theirs.tokenizer.mask_token or "<unk>")
    (spelt,) = vocabulary.encode(["de_DE deu_Latn __de__ >>fra<< </s> <mask> <pad>"])
    assert not set(spelt) & {2, *vocabulary.controls}


@every_family
def test_logits_match(imported, theirs, text):
    assert_same_logits(imported, theirs, *text)


@every_family
def test_the_native_decoder_scores_as_transformers_does(imported, theirs, text):
    text = [lines[:-1] for lines in text]  # the last source has a combining accent, which mnmt respells
    vocabulary = Vocabulary.load(imported)
    source = "de" if vocabulary.knows("de") else None
    scores = Translator.load(imported, device="cpu").score(*text, to="en", source=source)
    logits, labels = theirs.logits(*text)
    is_banned = torch.isin(torch.tensor(vocabulary.their_order()), torch.tensor(vocabulary.never_output()))
    is_banned = is_banned.repeat(len(labels), 1).scatter(1, labels[:, None], False)  # a target may have <unk>
    wanted = logits.double().masked_fill(is_banned, -torch.inf).log_softmax(1).gather(1, labels[:, None])[:, 0]
    assert_near(torch.tensor([each for score in scores for each in score.token_log_probs]), wanted, 1e-5)


@pytest.mark.parametrize("family", ["mbart25", "mbart50", "nllb"])
def test_crossconst_copies_the_target_under_its_own_tag(imported, theirs, text):
    model = Model.load(imported)
    german, english = text
    stage = Stage(objective="crossconst", alpha=2, label_smoothing=0)
    output = output_layer(model.network.embedding.weight, model.network.output_bias, stage)
    loss = forward(model.network, output, our_batch(model, german, english, stage)).loss
    a, target = theirs.logits(german, english)
    b, _ = theirs.logits(english, english, "en")
    wanted = textbook(a.double(), b.double(), target, ce_weights=(1, 0), kl_weights=(2, 0), normalizer=1)
    assert_near(loss, wanted, 1e-5)


@every_family
def test_greedy_translations_match_transformers_and_ctranslate2(imported, theirs, text, tmp_path):
    model = Model.load(imported)
    vocabulary = model.vocabulary
    scheme = model.card.model.tags
    line = text[0][0]
    source = "de" if tags_source(scheme) else None
    (translation,) = Translator.load(imported, device="cpu").translate([line], to="en", source=source, beam=1)
    never = set(vocabulary.never_output())
    banned = [place for place, row in enumerate(vocabulary.their_order()) if row in never]
    assert translation == theirs.greedy(line, 46, suppress_tokens=banned)

    export(imported, tmp_path / "ct2")
    splitter = tmp_path / "ct2" / ("source.spm" if vocabulary.splitters else "vocabulary.model")
    pieces = sentencepiece.SentencePieceProcessor(str(splitter)).encode(line, out_type=str)
    tags = source_tag(vocabulary, "de"), vocabulary.tag("en")
    around = [vocabulary.pieces[row] for row in tagged_source(scheme, [vocabulary.unk], *tags)]
    place = around.index("<unk>")
    tokens = around[:place] + pieces + (around[place + 1 :] if tags_source(scheme) else [])
    prefix = [vocabulary.pieces[tags[1]]] if tags_source(scheme) else []
    limit = min(3 * len(pieces) + 10, 46) + len(decoder_prefix(scheme, 0)) - 1
    converted = ctranslate2.Translator(str(tmp_path / "ct2"))
    (result,) = converted.translate_batch([tokens], [prefix], beam_size=1, max_decoding_length=limit)
    assert translation == vocabulary.decode([vocabulary.pieces.index(piece) for piece in result.hypotheses[0]])


@every_family
def test_embeddings_are_the_masked_mean_of_transformers_states(imported, theirs, text):
    text = [lines[:-1] for lines in text]  # the last source has a combining accent, which mnmt respells
    batch = theirs.batch(text[0])
    mask = batch.attention_mask[..., None]
    wanted = (theirs.model.get_encoder()(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
    encoder = load_encoder(str(imported), CPU, "fp32", "mean", None)
    assert_near(torch.from_numpy(encoder.of("de").encode(text[0])), wanted.double(), 1e-5)
    if theirs.codes:
        with pytest.raises(MnmtError, match="--src-lang"):
            encoder.encode(text[0])


def translate(model, *flags):
    return CliRunner().invoke(app, ["translate", str(model), *flags], input="Der Hund.\n")


@pytest.mark.parametrize(("family", "code"), [("mbart25", "de_DE"), ("nllb", "deu_Latn")])
def test_a_model_that_tags_its_sources_needs_from(imported, code):
    assert "--from" in str(translate(imported, "--to", "en").exception)
    short = translate(imported, "--to", "en", "--from", "de").stdout
    assert short == translate(imported, "--to", "en", "--from", code).stdout != ""


def test_from_is_accepted_for_any_model(trained):
    model = trained / "first"
    assert translate(model, "--to", "en", "--from", "de").stdout == translate(model, "--to", "en").stdout != ""
    assert "unknown language 'xx'" in str(translate(model, "--to", "en", "--from", "xx").exception)


@pytest.mark.parametrize(
    ("family", "languages", "directions", "beam"),
    [
        ("marian", ["en"], ["de-en"], 4),
        ("tagged marian", ["de", "en", "fr"], ["de-en", "de-fr", "fr-de", "fr-en"], 4),
    ],
)
def test_marian_says_what_it_was_trained_on(imported, languages, directions, beam):
    model = Model.load(imported)
    assert model.vocabulary.languages == languages
    assert model.card.directions == directions
    assert model.card.decoding.beam == beam
    assert model.card.model.learned_positions == 0


@pytest.mark.parametrize("family", ["marian"])
def test_a_bilingual_model_translates_one_way(imported):
    assert "translates only into en" in str(translate(imported, "--to", "de").exception)


def test_short_names():
    names = short_names(NLLB_CODES)
    assert len(set(names.values())) == len(NLLB_CODES)
    wanted = {"deu_Latn": "de", "arb_Arab": "ar", "pes_Arab": "fa", "swh_Latn": "sw", "tgl_Latn": "tl"}
    wanted |= {"ast_Latn": "ast", "zho_Hans": "zh", "zho_Hant": "zho_Hant", "ace_Arab": "ace_Arab", "ace_Latn": "ace"}
    assert {code: names[code] for code in wanted} == wanted
    assert short_names(["fr_BE", "fra", "fr", "pob", "por"]) == {
        "fr_BE": "fr_BE", "fra": "fra", "fr": "fr", "pob": "pob", "por": "pt",
    }  # fmt: skip


@every_family
def test_trimming_changes_nothing_for_the_text_that_it_keeps(imported, checkpoint, text, tmp_path):
    sources, targets = text[0][:2], text[1][:2]
    small = import_model(str(checkpoint), tmp_path / "small", sources + targets).vocabulary
    whole = Vocabulary.load(imported)
    kept = [whole.pieces.index(piece) for piece in small.pieces]
    assert len(small) < len(whole) - 30
    assert small.languages == whole.languages
    ours, target = our_logits(tmp_path / "small", sources, targets)
    wanted, whole_target = our_logits(imported, sources, targets)
    assert [kept[row] for row in target] == whole_target.tolist()
    assert_near(ours, wanted[:, kept].double(), 1e-6)
    for line, pieces in zip(text[0], whole.encode(text[0]), strict=True):
        if whole.unk not in pieces:
            assert small.decode(small.encode([line])[0]) == whole.decode(pieces)

    export_model(tmp_path / "small", tmp_path / "back")
    assert_same_logits(tmp_path / "small", Theirs(tmp_path / "back"), text[0] + SPACED, text[1] + SPACED)


@every_family
def test_a_round_trip_gives_the_same_weights(checkpoint, imported, theirs, text, tmp_path):
    export_model(imported, tmp_path / "back")
    back = Theirs(tmp_path / "back")
    weights = back.model.state_dict()
    for name, weight in theirs.model.state_dict().items():
        unused = 2 if "embed_positions" in name and theirs.model.config.model_type == "mbart" else 0
        assert torch.equal(weights[name][unused:], weight[unused:]), name
    before, after = theirs.batch(*text), back.batch(*text)
    assert all(torch.equal(before[key], after[key]) for key in before)
    assert_same_model(import_model(str(tmp_path / "back"), tmp_path / "again"), Model.load(imported))


@pytest.mark.parametrize("family", ["mbart25", "nllb", "tagged marian"])
def test_a_fine_tuned_model_goes_back_to_transformers(imported, corpus, text, tmp_path):
    overrides = [f"initial_model={imported}", f"data.folder={corpus}", "model.dropout=0.2", "training.updates=2"]
    overrides += ["data.monolingual=[{languages = ['de'], files = 'train.de'}]", "stages.second.denoising=0.5"]
    mnmt.train(parse_recipe(SHAPELESS, overrides, "tiny.toml"), tmp_path / "run", device="cpu")
    start = Model.load(imported)
    tuned = Model.load(tmp_path / "run/second")
    assert tuned.card.model == start.card.model.model_copy(update={"dropout": 0.2})
    old_rows = tuned.network.embedding.weight[: len(start.vocabulary)]
    assert 0 < (old_rows - start.network.embedding.weight).abs().max() < 0.2
    export_model(tmp_path / "run/second", tmp_path / "back")
    assert_same_logits(tmp_path / "run/second", Theirs(tmp_path / "back"), text[0] + SPACED, text[1] + SPACED)


@pytest.mark.parametrize("family", ["marian"])
def test_a_bilingual_model_trains_one_way(imported, corpus, tmp_path):
    """Its language model reads neither a piece nor a tag. French is new to it, and only a source."""
    pairs = "pairs = ['de-en', 'fr-en'], files = 'train.{lang}'"
    overrides = [f"initial_model={imported}", f"data.folder={corpus}", "training.updates=2", "data.test=[]"]
    overrides += ["data.valid=[{pairs = ['fr-en'], files = 'valid.{lang}', both_ways = false}]"]
    overrides += ["stages.first.objective=language_model", "training.validation.sentences=2"]
    with pytest.raises(MnmtError, match=r"translates only into en\..* If de is only a source, .* both_ways = false"):
        mnmt.prepare(parse_recipe(SHAPELESS, [*overrides, f"data.train=[{{{pairs}}}]"], "tiny.toml"), tmp_path / "no")
    overrides.append(f"data.train=[{{{pairs}, both_ways = false}}]")
    mnmt.train(parse_recipe(SHAPELESS, overrides, "tiny.toml"), tmp_path / "run", device="cpu")
    assert Model.load(tmp_path / "run/second").card.directions == ["de-en", "fr-en"]
    assert "bleu/fr-en" in log(tmp_path / "run/second", "valid")[-1]


def test_sources_with_neither_pieces_nor_a_tag_fit_a_batch():
    examples = [Example(NO_TAG, NO_TAG, [], [5, 6])] * 3
    passes = BatchText(examples, Methods(Stage()).translating, "marian")
    (group,) = passes.batch(passes.least_shape(128), normalizer=1).joint_passes
    assert group.source.sentences.owners.tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.filterwarnings("ignore:.*length limit", "ignore:.*has no tag for")
@pytest.mark.parametrize(
    ("family", "direction", "is_supervised"),
    [("marian", "de-en", True), ("m2m100", "de-en", False), ("nllb", "deu_Latn-eng_Latn", False)],
)
def test_evaluate_scores_what_translate_writes(imported, text, tmp_path, direction, is_supervised):
    source, target = direction.split("-")
    model = shutil.copytree(imported, tmp_path / "model")
    write_lines(tmp_path / f"test.{source}", text[0][:2], "utf-8")
    references = Translator.load(model, device="cpu").translate(text[0][:2], source=source, to=target)
    write_lines(tmp_path / f"test.{target}", references, "utf-8")
    scores = tmp_path / "scores.json"
    mnmt.evaluate(model, files=tmp_path / "test.{lang}", directions=direction, device="cpu", json=scores)
    (score,) = json.loads(scores.read_text())["directions"]
    assert (score["chrf"], score["supervised"]) == (100, is_supervised)


@pytest.mark.filterwarnings("ignore:.*length limit")
@pytest.mark.parametrize("family", ["nllb", "tagged marian"])
def test_criss_mines_with_an_import_and_trains_it(imported, corpus, tmp_path):
    recipe = f"""
        initial_model = '{imported}'
        data.folder = '{corpus}'
        data.max_length = 46
        data.monolingual = [{{ languages = ["en", "de"], files = "test.{{lang}}" }}]
        data.valid = [{{ pairs = ["en-de"], files = "valid.{{lang}}", part = "1/5" }}]
        training = {{ batch_tokens = 400, precision = "fp32", updates = 2, warmup = 1 }}
        criss = {{ pairs = ["en-de"], rounds = 1, threshold = 0, min_pairs = 2 }}
    """
    run_criss(parse_recipe(recipe, [], "criss.toml"), tmp_path, "cpu", False)
    final = Model.load(tmp_path / "final")
    assert {"de-en", "en-de"} <= set(final.card.directions)
    assert not torch.equal(final.network.embedding.weight, Model.load(imported).network.embedding.weight)


@pytest.mark.parametrize("family", ["tagged marian"])
def test_prepared_pairs_are_split_by_their_role_in_both_directions(imported, corpus, tmp_path):
    recipe = parse_recipe(SHAPELESS, [f"initial_model={imported}", f"data.folder={corpus}"], "tiny.toml")
    mnmt.prepare(recipe, tmp_path)
    mnmt.prepare(recipe, tmp_path)  # finds it unchanged
    data = PreparedData(tmp_path / "data")
    Model.new(Model.load(imported).card, data.vocabulary).save(tmp_path / "grown")  # a piece has gained its row
    export_model(tmp_path / "grown", tmp_path / "back")
    tokenizer = Theirs(tmp_path / "back").tokenizer
    order = data.vocabulary.their_order()
    streams = data.streams("valid")
    assert [(stream.source, stream.target) for stream in streams] == [("en", "de"), ("de", "en")]
    lines = zip(read_lines(corpus / "valid.en"), read_lines(corpus / "valid.de"), strict=True)
    english, german = min(lines, key=lambda pair: len("".join(pair)))
    for stream, pair in zip(streams, [(english, german), (german, english)], strict=True):
        encoded = tokenizer(pair[0], text_target=pair[1], add_special_tokens=False)
        wanted = [[order[token] for token in side] for side in (encoded.input_ids, encoded.labels)]
        assert wanted in [[side.tolist() for side in stream.pair(i)] for i in range(len(stream))]


@pytest.mark.parametrize("family", ["mbart25"])
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.max_length=47"], "48 positions, so data.max_length can be 46 at most"),
        (["model.width=32"], r"cannot change it: model.width: 16 → 32"),
    ],
)
def test_a_recipe_must_fit_its_initial_model(imported, corpus, tmp_path, overrides, message):
    overrides = [f"initial_model={imported}", f"data.folder={corpus}", "model={}", *overrides]
    with pytest.raises(MnmtError, match=message):
        mnmt.prepare(parse_recipe(RECIPE, overrides, "tiny.toml"), tmp_path)


@pytest.mark.parametrize(
    ("family", "tag", "is_special"),
    [
        ("mbart25", "ast_ES", True),
        ("mbart50", "ast_ES", False),
        ("nllb", "tyv_Cyrl", True),
        ("marian", ">>ast<<", False),
    ],
)
def test_a_tag_that_was_added_in_transformers_is_a_language(copy, tag, is_special, tmp_path):
    theirs = Theirs(copy)
    theirs.tokenizer.add_tokens([tag], special_tokens=is_special)
    theirs.tokenizer.save_pretrained(copy)
    row = theirs.tokenizer.convert_tokens_to_ids(tag)
    language = tag.strip("<>")[:3]
    if row >= theirs.model.config.vocab_size:
        with pytest.warns(UserWarning, match=f"no row in its embedding for {tag}"):
            assert not import_model(str(copy), tmp_path / "short").vocabulary.knows(language)
        theirs.model.resize_token_embeddings(row + 1, mean_resizing=False)
        theirs.model.save_pretrained(copy)

    model = import_model(str(copy), tmp_path / "ours")
    vocabulary = model.vocabulary
    assert vocabulary.tag(language) == vocabulary.tag(tag.strip("<>")) == vocabulary.their_order()[row]
    assert vocabulary.knows("en")
    export_model(tmp_path / "ours", tmp_path / "back")
    assert_same_model(import_model(str(tmp_path / "back"), tmp_path / "again"), model)


@pytest.mark.parametrize("family", ["mbart50", "nllb", "m2m100", "marian"])
def test_pieces_and_a_tag_that_were_appended_go_out_too(imported, text, tmp_path):
    old = Model.load(imported)
    grown = model_proto(old.vocabulary.serialized)
    lowest = min(each.score for each in grown.pieces)
    for piece in ("ж", "я", "жя"):
        grown.pieces.add(piece=piece, score=lowest - 1)
    grown.pieces.add(piece=old.vocabulary.spell_tag("tyv"), type="CONTROL")
    vocabulary = Vocabulary(grown.SerializeToString())
    assert vocabulary.tag("tyv") == len(vocabulary) - 1
    assert [vocabulary.encode(["жя"], target=target)[0][-1] for target in (False, True)] == [len(vocabulary) - 2] * 2

    Model.new(old.card, vocabulary).save(tmp_path / "grown")
    export_model(tmp_path / "grown", tmp_path / "back")
    back = Theirs(tmp_path / "back")
    pieces = back.tokenizer.convert_ids_to_tokens(range(len(vocabulary)))
    order = [vocabulary.pieces.index(storable(piece)) for piece in pieces]
    assert_same_logits(tmp_path / "grown", back, [*text[0], "жя я"], [*text[1], "ж жя"], order)
    assert import_model(str(tmp_path / "back"), tmp_path / "again").vocabulary.languages == vocabulary.languages


@pytest.mark.parametrize("family", ["marian"])
def test_positions_that_were_stored_in_half_precision_stay_as_they_are(copy, theirs, text, tmp_path):
    weights = load_file(copy / "model.safetensors")
    weights |= {name: table.clone() for name, table in theirs.model.state_dict().items() if "positions" in name}
    save_file({name: weight.half() for name, weight in weights.items()}, copy / "model.safetensors")
    assert import_model(str(copy), tmp_path / "ours").card.model.learned_positions == 48
    assert_same_logits(tmp_path / "ours", Theirs(copy), *text)
    export_model(tmp_path / "ours", tmp_path / "back")
    assert_same_logits(tmp_path / "ours", Theirs(tmp_path / "back"), *text)


def editing(file, **changes):
    return lambda folder: edit_json(folder / f"{file}.json", **changes)


def drop_a_merge(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    del tokenizer["model"]["merges"][30]
    edit_json(folder / "tokenizer.json", **tokenizer)


def untie(folder):
    weights = load_file(folder / "model.safetensors")
    for name in ("lm_head", "model.encoder.embed_tokens", "model.decoder.embed_tokens"):
        weights[f"{name}.weight"] = weights["model.shared.weight"] + (name == "lm_head")
    save_file(weights, folder / "model.safetensors")
    edit_json(folder / "config.json", tie_word_embeddings=False)


def separate_vocabularies(folder):
    shutil.copy(folder / "vocab.json", folder / "target_vocab.json")
    edit_json(folder / "tokenizer_config.json", separate_vocabs=True)


def add_a_word(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["covfefe"])
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize(
    ("family", "damage", "message"),
    [
        ("mbart25", lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "pickle"),
        ("mbart25", lambda folder: (folder / "sentencepiece.bpe.model").unlink(), "lacks mBART's vocabulary"),
        ("mbart25", lambda folder: (folder / "tokenizer.json").write_text("{}"), "could not load"),
        ("mbart25", editing("config", d_model="wide"), "could not load"),
        ("mbart25", editing("config", model_type="bart"), "is a bart model"),
        ("mbart50", lambda folder: (folder / "tokenizer_config.json").unlink(), "has the rows of mBART-50"),
        ("nllb", editing("tokenizer_config", legacy_behaviour=True), "legacy_behaviour = True"),
        ("nllb", drop_a_merge, "the merges of"),
        ("nllb", add_a_word, "added tokens, such as 'covfefe'"),
        ("m2m100", lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "damaged"),
        ("m2m100", editing("config", encoder_layers=3), "lacks 16 weights"),
        ("m2m100", editing("config", decoder_attention_heads=4), "different encoder_attention_heads"),
        ("m2m100", editing("config", activation_function="gelu_new"), "activation_function = gelu_new"),
        ("m2m100", editing("config", pad_token_id=0), "pad_token_id = 0"),
        ("m2m100", editing("config", decoder_start_token_id=0), "decoder_start_token_id = 0 and 2"),
        ("m2m100", editing("generation_config", forced_bos_token_id=0), "forced_bos_token_id = 0"),
        ("m2m100", editing("tokenizer_config", sp_model_kwargs={"enable_sampling": True}), "sp_model_kwargs"),
        ("m2m100", editing("vocab", twin=5), "gives the id 5 to"),
        ("m2m100", untie, "lm_head of its own"),
        ("marian", editing("config", share_encoder_decoder_embeddings=False), "share_encoder_decoder_embeddings"),
        ("marian", separate_vocabularies, "separate_vocabs = True"),
        ("marian", editing("tokenizer_config", target_lang=None), "target_lang"),
        ("marian", editing("generation_config", bad_words_ids=[[7]]), r"bad_words_ids = \[\[7\]\]"),
        ("marian", editing("generation_config", bad_words_ids=[[1, 1]]), "bad_words_ids"),
        ("marian", editing("generation_config", forced_eos_token_id=7), "forced_eos_token_id = 7"),
        ("marian", editing("generation_config", num_beams=100), "num_beams"),
    ],
)
def test_what_cannot_be_imported_is_named(copy, tmp_path, damage, message):
    damage(copy)
    with pytest.raises(MnmtError, match=message):
        import_model(str(copy), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("family", ["m2m100", "mbart25"])
def test_their_search_settings_are_taken_or_else_named(copy, theirs, tmp_path):
    settings = {"num_beams": 3, "no_repeat_ngram_size": 4, "repetition_penalty": 1.2}
    edit_json(copy / "generation_config.json", forced_bos_token_id=theirs.english_tag(), **settings)
    with pytest.warns(UserWarning, match="has repetition_penalty, which"):
        decoding = import_model(str(copy), tmp_path / "out").card.decoding
    assert (decoding.beam, decoding.no_repeat_ngram) == (3, 4)
    export_model(tmp_path / "out", tmp_path / "back")
    assert import_model(str(tmp_path / "back"), tmp_path / "again").card.decoding == decoding


@pytest.mark.parametrize("family", ["m2m100", "marian"])
def test_pieces_of_u0000_keep_their_numbers_there_and_back(copy, tmp_path):
    ids = json.loads((copy / "vocab.json").read_text())
    if "\0" not in ids:
        ids["\0"] = ids.pop("☃")
        (copy / "vocab.json").write_text(json.dumps(ids))
    vocabulary = import_model(str(copy), tmp_path / "ours").vocabulary
    row = vocabulary.their_order()[ids["\0"]]
    assert row in vocabulary.never_output()
    if vocabulary.style == "m2m100":  # Marian's rules take U+0000 out of a text
        assert row in vocabulary.encode(["Der\0Hund"])[0]
    export_model(tmp_path / "ours", tmp_path / "back")
    assert json.loads((tmp_path / "back/vocab.json").read_text()) == ids
    assert "\0" not in "".join(Theirs(tmp_path / "back").tokenizer.all_special_tokens)


@pytest.mark.parametrize("family", ["mbart25", "mbart50"])
def test_mbarts_tags_need_not_be_marked_as_special(copy, imported, tmp_path):
    edit_json(copy / "tokenizer_config.json", additional_special_tokens=None)
    assert_same_model(import_model(str(copy), tmp_path / "ours"), Model.load(imported))


@pytest.mark.parametrize("family", ["nllb"])
@pytest.mark.parametrize("listed", [None, NLLB_CODES])
def test_nllbs_tags_have_their_rows_with_a_sentencepiece_model_alone(copy, imported, corpus, listed, tmp_path):
    (copy / "tokenizer.json").unlink()
    (copy / "sentencepiece.bpe.model").write_bytes(learn(corpus, "en de fr", "bpe"))
    settings = {"tokenizer_class": "NllbTokenizer", "additional_special_tokens": listed}
    (copy / "tokenizer_config.json").write_text(json.dumps(settings))
    assert_same_model(import_model(str(copy), tmp_path / "ours"), Model.load(imported))
