"""The package's folders, and the order in which they import each other."""

import ast
import graphlib
import re

from conftest import ROOT

from lexicon import files

FOLDERS = ["", "corpus", "forest", "tokenizer", "training", "run", "comparison", "interop", "use"]
COPIED = {"model", "morph", "portable"}
SCRIPTS = {path.stem for path in ROOT.glob("*.py")} - COPIED
MODULES = {path.stem: path for path in ROOT.glob("*.py")}
for path in (ROOT / "lexicon").rglob("*.py"):
    MODULES[".".join(path.relative_to(ROOT / "lexicon").with_suffix("").parts).removesuffix(".__init__")] = path


def imports_of(name):
    found = set()
    for node in ast.walk(ast.parse(MODULES[name].read_bytes())):
        if isinstance(node, ast.Import):
            assert not {alias.name for alias in node.names} & (SCRIPTS | COPIED), name
        elif isinstance(node, ast.ImportFrom):
            assert not node.level and node.module not in SCRIPTS | COPIED, name
            for alias in node.names if node.module.partition(".")[0] == "lexicon" else []:
                whole = f"{node.module}.{alias.name}".removeprefix("lexicon.")
                found.add(whole if whole in MODULES else whole.rpartition(".")[0])
    return found & MODULES.keys()


def rank_of(name):
    folder = name.partition(".")[0]
    return len(FOLDERS) if name in SCRIPTS else FOLDERS.index(folder if folder in FOLDERS else "")


def test_a_folder_imports_only_those_before_it_and_the_package_imports_no_script():
    needs = {name: imports_of(name) for name in MODULES if name != "__init__"}
    assert "run.timing" in needs["comparison.jobs"]
    assert [(name, other) for name in needs for other in needs[name] if rank_of(other) > rank_of(name)] == []
    assert not any(needs[name] for name in COPIED)
    graphlib.TopologicalSorter(needs).prepare()


def test_the_sources_that_name_a_cache_are_those_of_every_folder():
    assert {name.rpartition("/")[0] for name in files.SOURCES} == set(FOLDERS)


def test_the_map_of_the_package_names_every_module():
    named = set(re.findall(r"`(\w+)\.py`", (ROOT / "docs/CODE.md").read_text(encoding="utf-8")))
    assert {path.stem for path in (ROOT / "lexicon").rglob("[a-z]*.py")} <= named


def test_every_link_in_the_docs_leads_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]:
        for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8")):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            text = target.read_text(encoding="utf-8") if anchor and target.exists() else ""
            anchors = [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text)
            ]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append((page.name, link))
    assert broken == []
