"""Build a dictionary: for any language from an analyser or a file, or the bundled English one from its own sources.

    python build_dictionary.py --language=fi --data=PATH --source=voikko --out=fi.json
    python build_dictionary.py --forest=v3

An analyser reads the words of the training split only, and a treebank's held-out sentences are left out.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

from lexicon import cli, corpus
from lexicon.flags import read_options
from lexicon.forest import english
from lexicon.forest.analysers import ANALYSERS
from lexicon.forest.build import build_for, check_source, sample_of
from lexicon.forest.format import Forest, destination, load_forest, report_coverage, save_forest
from lexicon.forest.wordlists import read_morphynet

language = "en"  # an ISO 639-1 code
source = ""  # simplemma, voikko, pymorphy3, or a UniMorph, MorphyNet or CoNLL-U file; by default ours or simplemma
data = ""  # the corpus whose training words an analyser reads: wikipedia, a file or a folder
paras = None  # use the first N training paragraphs; by default all
forest = "v6"  # our English: v6 is inflection; v3 adds derivation to the bundled v6
morphynet = ""  # v3: the path of eng.derivational.v1.tsv, which may be .gz or .xz; by default it is downloaded
out = ""  # the file to write; by default dictionary/forest_v6.json, forest_v3.json or forest_LANGUAGE.json


def main(argv: Sequence[str] | None = None) -> None:
    cfg = read_options(globals(), argv)
    cli.require(cfg.forest in ("v6", "v3"), f"unknown --forest={cfg.forest}; choose v6 or v3")
    cli.require(cfg.forest == "v3" or not cfg.morphynet, "--morphynet needs --forest=v3")
    ours = cfg.language == "en" and not cfg.source
    cli.require(ours or cfg.forest == "v6", "--forest=v3 is our English; give a MorphyNet file as --source")
    splits = corpus.load(cfg.data, cfg.paras, cfg.language) if cfg.data else {}
    text: Iterable[str] = splits["train"] if splits else []
    built: Forest
    if not ours:
        source = check_source(cfg.language, cfg.source)
        cli.require(cfg.data or source not in ANALYSERS, f"{source} reads the words of a corpus; name it with --data")
        held_out = list(corpus.held_out(splits)) if splits else []
        built = build_for(cfg.language, source, text, held_out) | {"built_from": sample_of(source, text, held_out)}
    elif cfg.forest == "v3":
        edges = read_morphynet(Path(cfg.morphynet)) if cfg.morphynet else english.download_morphynet()
        built = english.add_derivation(load_forest(), edges)
    else:
        built = english.build()
    path = Path(cfg.out or destination(cfg.forest if ours else cfg.language))
    save_forest(built, path)
    slots = {slot for slot, _ in built["parent"].values()}
    print(f"{path}: {len(built['roots']):,} roots, {len(built['parent']):,} linked forms, {len(slots)} slots")
    if cfg.data:
        print(report_coverage(built, text, str(path)))


if __name__ == "__main__":
    cli.run(main)
