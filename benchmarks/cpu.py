"""Run glassgpt beside llama.cpp, CTranslate2 and transformers, and print how it stands against its targets.

    pip install '.[dev]' llama-cpp-python ctranslate2
    python benchmarks/cpu.py --text wiki.test.raw --results gpt2.json --picture gpt2.png
    python benchmarks/cpu.py --text wiki.test.raw --rows decode prefill --engines exact llama-f16 --rounds 2
    python benchmarks/cpu.py --results gpt2.json        # print saved results again

It needs Linux, an otherwise idle machine, and a model with GPT-2's tokenizer and context.
"""

import argparse
import json
import os
import sys
import time
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from harness import machine, report
from harness.engines import ENGINES
from harness.rows import ROWS

from glassgpt.errors import GlassGPTError, check_int
from glassgpt.files import atomic
from glassgpt.text.reading import read_json_object

ALL_ROWS = ["quality", "memory", *ROWS, "startup", "first-run"]


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--text", nargs="+", metavar="FILE", help="prompts come from each in turn; quality and sentences, the first")
    add("--model", default="gpt2", help="a name or a Hugging Face folder (default: gpt2)")
    add("--engines", nargs="+", choices=ENGINES, default=list(ENGINES), metavar="ENGINE", help=", ".join(ENGINES))
    add("--rows", nargs="+", choices=ALL_ROWS, default=ALL_ROWS, metavar="ROW", help=", ".join(ALL_ROWS))
    add("--rounds", type=int, default=3, help="turns for each engine; decode and prefill take twice as many")
    add("--threads", type=int, default=machine.cores(), help="for every engine (default: all cores)")
    add("--sentences", type=int, default=2000, help="how many to score in a round")
    add("--windows", type=int, default=2, choices=(1, 2, 3), help="of 1,024 tokens, on which quality is judged")
    add("--no-heats", action="store_true", help="run even the slowest peers at full length")
    add("--avx2", action="store_true", help="hold every engine to AVX2; LLAMA_CPP_LIB_PATH names such a llama.cpp")
    add("--results", type=Path, help="a JSON file; rows that are measured replace those in it, and the rest stay")
    add("--picture", type=Path, help="draw decode speed against quality in this .png or .svg file")
    options = parser.parse_args()
    if not (options.text or options.results):
        parser.error("give --text to measure, or --results to print what was saved")
    for name in ("rounds", "threads", "sentences"):
        check_int(f"--{name}", getattr(options, name), 1)
    return options


def measure(options):
    # Every engine's process imports this file, so what only the parent needs is imported here, out of their memory.
    from harness.corpus import Corpus
    from harness.race import Race

    from glassgpt.sources import open_checkpoint

    os.environ.update(machine.AVX2_ONLY if options.avx2 else {})
    checkpoint = open_checkpoint(options.model)
    setting = {"model": options.model, "cpu": machine.describe(), "threads": options.threads, "avx2": options.avx2}
    results = setting | {"parameters": checkpoint.config.parameter_count}
    results |= {"versions": {}, "rows": {}}
    if options.results and options.results.exists():
        results = read_json_object(options.results)
        if any(results.get(key) != value for key, value in setting.items()):
            raise GlassGPTError(f"{options.results} is for another model, machine or setting; name a new file")

    with Race(options, Corpus(options.text, checkpoint.tokenizer)) as race:
        results["versions"] |= {entry.package: version(entry.package) for entry in race.entries.values()}
        results["texts"] = [Path(text).name for text in options.text]
        race.prepare()
        for row in sorted(set(options.rows), key=ALL_ROWS.index):
            start = time.perf_counter()
            results["rows"][row] = race.measure(row)
            if row == "decode":
                results["rows"][row]["bandwidth"] = machine.bandwidth(options.threads)
            if options.results:
                options.results.parent.mkdir(parents=True, exist_ok=True)
                with atomic(options.results) as temporary:
                    temporary.write_text(json.dumps(results, indent=1) + "\n")
            print(f"{row} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
    return results


def main():
    options = parse_options()
    results = measure(options) if options.text else read_json_object(options.results)
    print(report.markdown(results))
    if options.picture:
        if not {"quality", "decode"} <= results["rows"].keys():
            raise GlassGPTError("the picture needs the rows quality and decode")
        report.draw(results, options.picture)


if __name__ == "__main__":
    try:
        main()
    except GlassGPTError as error:
        sys.exit(f"error: {error}")
    except PackageNotFoundError as error:
        sys.exit(f"error: install {error.name}, or leave its engines out with --engines")
