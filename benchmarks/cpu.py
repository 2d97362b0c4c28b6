"""Run glassgpt beside llama.cpp, CTranslate2, OpenVINO and transformers, and print how it stands against its targets.

    pip install '.[dev]' llama-cpp-python ctranslate2 openvino-genai
    python benchmarks/cpu.py --text wiki.test.raw --prepare        # convert the peers' models, once
    python benchmarks/cpu.py --text wiki.test.raw --results gpt2.json
    python benchmarks/cpu.py --text wiki.test.raw --rows decode prefill --engines exact llama-f16
    python benchmarks/cpu.py --results gpt2.json --picture gpt2.png        # print saved results again

It needs Linux, an otherwise idle machine, and a model with a context of at least 1,024 tokens. OpenVINO's models are
made by `optimum-cli`, from optimum-intel, which may be installed in another environment.
"""

import argparse
import os
import sys
import time
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from harness import machine, report, results
from harness.engines import ENGINES, WINDOW
from harness.rows import ROWS, Decode
from harness.targets import LEAST_ROUNDS

from glassgpt.errors import GlassGPTError, check_int

ALL_ROWS = [*ROWS, "quality", "memory", "startup", "first-run"]


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--text", nargs="+", metavar="FILE", help="prompts come from each in turn; quality and sentences, the first")
    add("--model", default="gpt2", help="a name or a Hugging Face folder (default: gpt2)")
    add("--engines", nargs="+", choices=ENGINES, default=list(ENGINES), metavar="ENGINE", help=", ".join(ENGINES))
    add("--rows", nargs="+", choices=ALL_ROWS, default=ALL_ROWS, metavar="ROW", help=", ".join(ALL_ROWS))
    add("--rounds", type=int, default=LEAST_ROUNDS, help="turns for each engine (default: %(default)s)")
    add("--threads", type=int, default=machine.cores(), help="for every engine (default: all physical cores)")
    add("--prepare", action="store_true", help="only convert the model for the peers")
    add("--heats", type=Path, metavar="FILE", help="race the peers that won the heats of these earlier results")
    add("--avx2", action="store_true", help="hold every engine to AVX2; LLAMA_CPP_LIB_PATH names such a llama.cpp")
    add("--results", type=Path, metavar="FILE", help="a new JSON file or, without --text, one to print")
    add("--picture", type=Path, help="draw decode speed against quality in this .png or .svg file")
    add("--quality", type=Path, metavar="FILE", help="results from which the picture takes the quality row")
    options = parser.parse_args()
    if not (options.text or options.results):
        parser.error("give --text to measure, or --results to print what was saved")
    for name in ("rounds", "threads"):
        check_int(f"--{name}", getattr(options, name), 1)
    return options


def describe(options, config):
    from harness.convert import weight_files

    if config.context_length < WINDOW:
        raise GlassGPTError(f"the benchmark needs a context of {WINDOW:,} tokens, not {config.context_length:,}")
    engines = [name for name in ENGINES if name in options.engines]
    return results.begin(options) | {
        "avx2": options.avx2,
        "vnni": machine.has_vnni() and not options.avx2,
        "parameters": config.parameter_count,
        "file_bytes": sum(path.stat().st_size for path in weight_files(options.model)),
        "context": config.context_length,
        "engines": engines,
        "versions": {ENGINES[name].package: version(ENGINES[name].package) for name in engines},
        "heats_from": None,
    }


def earlier_heats(path, run):
    earlier = results.load(path)
    if different := [
        key for key in ("model", "cpu", "threads", "avx2", "engines", "versions") if earlier[key] != run[key]
    ]:
        raise GlassGPTError(f"the heats of {path} do not apply: it differs in {', '.join(different)}")
    run["heats_from"] = earlier["heats_from"] or earlier["date"]
    return {key: row["heat"] for key, row in earlier["rows"].items() if key in ROWS}


def stages(rows, context):
    """Lists of rows that are measured together: those of decoding take turns within each round."""
    keys = [key for key in ALL_ROWS if key in rows and (key not in ROWS or ROWS[key].context <= context)]
    together = [key for key in keys if isinstance(ROWS.get(key), Decode)]
    return [stage for stage in [together, *([key] for key in keys if key not in together)] if stage]


def measure(options):
    # Every engine's process imports this file, so what only the parent needs is imported here, out of their memory.
    from harness.corpus import Corpus
    from harness.race import Race

    from glassgpt.sources import open_checkpoint

    os.environ.update(machine.AVX2_ONLY if options.avx2 else {})
    checkpoint = open_checkpoint(options.model)
    run = describe(options, checkpoint.config)
    heats = earlier_heats(options.heats, run) if options.heats else {}
    with Race(options, Corpus(options.text, checkpoint.tokenizer), heats) as race:
        race.prepare()
        for keys in [] if options.prepare else stages(options.rows, run["context"]):
            start, key = time.perf_counter(), keys[0]
            run["rows"] |= race.speeds(keys) if key in ROWS else {key: getattr(race, key.replace("-", "_"))()}
            results.save(run, options.results)
            print(f"{', '.join(keys)} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
    return run


def main():
    options = parse_options()
    run = measure(options) if options.text else results.load(options.results)
    if not options.prepare:
        print(report.markdown(run))
    if options.picture:
        source = results.load(options.quality) if options.quality else run
        if "quality" not in source["rows"] or "decode" not in run["rows"] or source["model"] != run["model"]:
            raise GlassGPTError("the picture needs the rows quality and decode, of one model")
        report.draw(run, source["rows"]["quality"], options.picture)


if __name__ == "__main__":
    try:
        main()
    except GlassGPTError as error:
        sys.exit(f"error: {error}")
    except PackageNotFoundError as error:
        sys.exit(f"error: install {error.name}, or leave its engines out with --engines")
