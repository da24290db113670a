"""Runs one suite of benchmarks or all, on the GPU if there is one, and writes a page of tables and a plot for each.

Options that are not listed here go to pytest: --rounds N, --tiny, -k EXPRESSION, for mining
--embeddings=X.npy,Y.npy, for linear and update --multi30k=FOLDER, for decoding that and --model=FOLDER,
and for nllb --layers N.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import report
from measure import DEVICE

HERE = Path(__file__).parent
SUITES = sorted(path.stem.removeprefix("bench_") for path in HERE.glob("bench_*.py"))
ROUNDS = {"update": 3, "decoding": 3, "mining": 3, "nllb": 2}  # of the slow suites, unless --rounds is given


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=[*SUITES, "all"])
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="the folder to write to")
    arguments, for_pytest = parser.parse_known_args()
    for suite in SUITES if arguments.suite == "all" else [arguments.suite]:
        rounds = [f"--rounds={ROUNDS[suite]}"] if suite in ROUNDS else []
        run(suite, arguments.out, [*rounds, *for_pytest])


def run(suite: str, out: Path, for_pytest: list[str]) -> None:
    # torch reads the variable once, so each allocator takes a process. Only the logits suite is bound by page faults.
    runs = []
    for huge_pages in ("1", "0") if DEVICE == "cpu" and suite == "logits" else ("1",):
        with tempfile.TemporaryDirectory() as folder:
            results = Path(folder, "results.json")
            command = [sys.executable, "-m", "pytest", "-q", HERE / f"bench_{suite}.py", "--benchmark-quiet"]
            environment = os.environ | {"THP_MEM_ALLOC_ENABLE": huge_pages}
            subprocess.run([*command, f"--benchmark-json={results}", *for_pytest], env=environment, check=True)
            runs.append(json.loads(results.read_text(encoding="utf-8")))

    out.mkdir(parents=True, exist_ok=True)
    page = out / f"{suite}.md"
    report.write(runs, page)
    print(page.read_text(encoding="utf-8"), f"Written to {page}", sep="\n")


if __name__ == "__main__":
    main()
