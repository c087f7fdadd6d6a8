"""Check DiffsampScheduler in every diffusers pipeline for which a tiny model can be built.

The models come from the tests in a checkout of diffusers near the installed release. Those tests import
pytest, parameterized and requests-mock; a few pipelines also need ftfy, opencv, sentencepiece or torchsde.
An interrupted run continues where it stopped, unless the code has changed since.
"""

import argparse
import hashlib
import json
import os
import time
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # read on import

import diffusers
import torch

import diffsamp

from . import stand_ins
from .cases import Suite, family, pipeline_names
from .isolation import isolated
from .summary import counts, markdown
from .verdicts import NOT_BUILT, Record, collect, examine


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.survey", description=__doc__)
    parser.add_argument("source", type=Path, help="a checkout of diffusers")
    parser.add_argument("names", nargs="*", default=["*"], help="pipelines, such as FluxInpaint or 'Wan*'")
    parser.add_argument(
        "--out", type=Path, default=Path("out/survey"), help="for survey.json, survey.md and logs"
    )
    parser.add_argument(
        "--stock", type=Path, default=Path("out/survey-stock"), help="keeps the stock results"
    )
    parser.add_argument("--seconds", type=float, default=300, help="the limit for one check")
    parser.add_argument("--gigabytes", type=float, default=8, help="the limit for one pipeline")
    options, known = parser.parse_args(), pipeline_names()
    chosen: set[str] = set()
    for pattern in options.names:
        matches = [
            name
            for name in known
            if fnmatchcase(name.replace("Pipeline", ""), pattern.replace("Pipeline", ""))
        ]
        if not matches:
            parser.error(f"no pipeline matches {pattern!r}")
        chosen.update(matches)
    options.names = sorted(chosen)
    return options


def code_version() -> str:
    folders = (Path(diffsamp.__file__).parent, Path(__file__).parent)
    sources = b"".join(path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py")))
    return hashlib.sha256(sources + diffusers.__version__.encode()).hexdigest()[:12]


def survey(name: str, suite: Suite, options: argparse.Namespace) -> Record:
    try:
        work = partial(examine, name, list(suite.testers(name)), options.stock)
    except ImportError as error:
        return collect(iter([{"verdict": NOT_BUILT, "message": f"its tests cannot be imported: {error}"}]))
    return collect(isolated(work, options.out / "logs" / f"{name}.log", options.seconds, options.gigabytes))


def save(results: dict[str, Record], folder: Path) -> None:
    ordered = dict(sorted(results.items()))
    (folder / "survey.partial").write_text(json.dumps(ordered, indent=1))
    (folder / "survey.partial").replace(folder / "survey.json")
    (folder / "survey.md").write_text(markdown(ordered, diffusers.__version__))


def main() -> None:
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    options, code = arguments(), code_version()
    suite, saved = Suite(options.source), options.out / "survey.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    for folder in (options.out / "logs", options.stock):
        folder.mkdir(parents=True, exist_ok=True)
    stand_ins.install()
    for name in options.names:
        if results.get(name, {}).get("code") != code:
            started, result = time.monotonic(), survey(name, suite, options)
            results[name] = {
                "family": family(name),
                "code": code,
                "seconds": round(time.monotonic() - started, 1),
            } | result
            save(results, options.out)
        print(f"{name}: {results[name]['verdict']}. {results[name]['reason']}", flush=True)
    print(counts({name: results[name] for name in options.names}))
    if stale := sum(result["code"] != code for result in results.values()):
        print(f"{stale} other results in {saved} are from earlier code")


if __name__ == "__main__":
    main()
