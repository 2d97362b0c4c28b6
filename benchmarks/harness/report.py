"""Markdown tables and the picture, from saved results."""

from statistics import median

from harness import targets
from harness.engines import ENGINES
from harness.results import Ratio, verdict
from harness.rows import ROWS

SMALLEST_KL = 1e-6  # where the picture's axis starts
TITLES = {key: row.title for key, row in ROWS.items()} | {"startup": "predict, start to exit"}
NOT_RUN = "not run"


def markdown(results):
    versions = ", ".join(f"{package} {version}" for package, version in results["versions"].items())
    parts = [f"### {results['model']}", f"Commit {results['commit']}, on {machine(results)}; {versions}."]
    if absent := [entry.label for name, entry in ENGINES.items() if entry.groups and name not in results["engines"]]:
        parts.append(f"**These peers were left out:** {'; '.join(absent)}.")
    if results["heats_from"]:
        parts.append(f"The peers were chosen by the heats of a run on this machine at {results['heats_from']}.")
    parts.append(table(["Row", "Engine", "Measured", "Target", "Result"], verdicts(results)))
    parts += [speed_table(results["rows"]), engine_table(results["rows"])]
    return "\n\n".join(part for part in parts if part) + "\n"


def machine(results):
    threads = "1 thread" if results["threads"] == 1 else f"{results['threads']} threads"
    return f"{threads} of {results['cpu']}" + (", held to AVX2" if results.get("avx2") else "")


def table(header, lines):
    lines = list(lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *lines]) if lines else ""


def verdicts(results):
    """Every target that applies to the model has a line, measured or not."""
    rows = results["rows"]
    for name in ("exact", "int8"):
        yield "quality", name, *quality_verdict(results, name)
        for key, by_engine in targets.speeds(results["model"], results["vnni"]).items():
            if key not in ROWS or ROWS[key].context <= results["context"]:
                yield TITLES[key], name, *speed_verdict(rows.get(key, {}).get("rates", {}), name, by_engine[name])
        most = targets.megabytes(name, results["parameters"], results["file_bytes"])
        yield "peak memory", name, *limit_verdict(rows.get("memory", {}).get(name), most, "MB")
        yield "first run", name, *limit_verdict(rows.get("first-run", {}).get(name), targets.FIRST_RUN_SECONDS, "s")


def speed_verdict(rates, name, target):
    """Against whichever peer of the target's group gives the lowest ratio."""
    wanted = f"{target.factor}× {target.group}"
    peers = [peer for peer in rates if target.group in ENGINES[peer].groups]
    if name not in rates or not peers:
        return "", wanted, NOT_RUN
    ratio, peer = min((Ratio.of(rates[name], rates[peer]), peer) for peer in peers)
    return f"{ratio} {ENGINES[peer].label}", wanted, ratio.verdict(target.factor)


def limit_verdict(value, most, unit):
    wanted = f"{most:,.0f} {unit}"
    return ("", wanted, NOT_RUN) if value is None else (f"{value:,.0f} {unit}", wanted, verdict(value <= most))


def quality_verdict(results, name):
    quality = results["rows"].get("quality", {})
    most_error = targets.largest_error(quality["hf-f32"]["largest_error"] if quality else 0)
    most_kl, least_same = targets.int8_quality(results["model"])
    wanted = f"{most_error:.2g}; all" if name == "exact" else f"{most_kl}; {least_same:.1%}"
    if not (figures := quality.get(name)):
        return "", wanted, NOT_RUN
    kl, same, _, error, texts = quality_cells(figures)
    if name == "exact":
        met = figures["largest_error"] <= most_error and figures["same_greedy_texts"] == figures["greedy_texts"]
        return f"largest error {error}; {texts} greedy texts the same", wanted, verdict(met)
    return f"KL {kl}; same {same}", wanted, verdict(figures["kl"] <= most_kl and figures["same"] >= least_same)


def quality_cells(figures):
    return (
        f"{figures['kl']:.2g}",
        f"{figures['same']:.1%}",
        f"{figures['perplexity_change']:+.2%}",
        f"{figures['largest_error']:.2g}",
        f"{figures['same_greedy_texts']} of {figures['greedy_texts']}",
    )


def speed(rows, key, name):
    """An engine's median in a row or, failing that, its speed in the heat."""
    row = rows[key]
    return median(row["rates"][name]) if name in row["rates"] else row["heat"].get(name)


def spread(rates):
    return f"{median(rates):,.0f} ({min(rates):,.0f}–{max(rates):,.0f})"


def speed_cell(row, name):
    if name in row["rates"]:
        return spread(row["rates"][name])
    return f"{row['heat'][name]:,.0f}†" if name in row["heat"] else ""


def speed_table(rows):
    keys = [key for key in ROWS if key in rows]
    lines = ([entry.label, *(speed_cell(rows[key], name) for key in keys)] for name, entry in ENGINES.items())
    text = table(["Engine", *(ROWS[key].title for key in keys)], (line for line in lines if any(line[1:])))
    return text and f"Tokens a second: median (range). † From a short heat, after which the fastest went on.\n\n{text}"


def engine_table(rows):
    lines = []
    for name, entry in ENGINES.items():
        figures, peak = rows.get("quality", {}).get(name), rows.get("memory", {}).get(name)
        if figures or peak:
            cells = quality_cells(figures) if figures else [""] * 5
            lines.append([entry.label, *cells, f"{peak:,.0f}" if peak else ""])
    header = ["Engine", "KL", "Same top token", "Perplexity", "Largest error", "Same greedy text", "Peak MB"]
    return table(header, lines)


def draw(results, quality, path):
    """Speed against quality."""
    from matplotlib.figure import Figure

    rows = results["rows"]
    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()
    taken = []
    for name, figures in quality.items():
        if rate := speed(rows, "decode", name):
            entry, place = ENGINES[name], (max(figures["kl"], SMALLEST_KL), rate)
            colour, weight = ("#c2410c", "bold") if entry.ours else ("#475569", "normal")
            axes.scatter(*place, s=70 if entry.ours else 35, color=colour, zorder=2)
            text = {"color": colour, "weight": weight, "size": 9, "va": "center"}
            crowded = any(0.1 < kl / place[0] < 10 and 0 <= other - rate < 0.15 * rate for kl, other in taken)
            axes.annotate(f"{entry.label}, {rate:.0f}", place, (8, -7 * crowded), textcoords="offset points", **text)
            taken.append(place)
    axes.set(xscale="log", xlim=(SMALLEST_KL / 2, 100), ylim=(0, axes.get_ylim()[1] * 1.05))
    axes.set_xlabel("KL divergence from float64 (left is better; less than 10⁻⁶ is drawn at 10⁻⁶)")
    axes.set_ylabel("tokens a second, default sampling")
    axes.set_title(f"{results['model']} on {machine(results)}")
    axes.grid(color="#e2e8f0")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)
