"""Markdown tables and the picture, from saved results."""

from statistics import mean, median

from harness.engines import ENGINES
from harness.rows import ROWS

MEMORY_TARGETS, GPT2_PARAMETERS = {"exact": 900, "int8": 450}, 124_439_808
STARTUP_TARGET, FIRST_RUN_TARGET = 4, 60
SMALLEST_KL = 1e-6  # where the picture's axis starts


def markdown(results):
    rows = results["rows"]
    versions = ", ".join(f"{package} {version}" for package, version in results["versions"].items())
    parts = [f"### {results['model']}", f"{machine(results)}; {versions}."]
    parts.append(table(["Row", "Engine", "Measured", "Target", "Result"], targets(results)))
    parts += speed_tables(rows)
    parts.append(engine_table(results))
    return "\n\n".join(part for part in parts if part) + "\n"


def machine(results):
    threads = "1 thread" if results["threads"] == 1 else f"{results['threads']} threads"
    return f"{threads} of {results['cpu']}" + (", held to AVX2" if results["avx2"] else "")


def table(header, lines):
    lines = list(lines)
    return lines and "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *lines])


def targets(results):
    for name in ("exact", "int8"):
        for row, measured, target, met in verdicts(results, name):
            yield row, name, measured, target, "met" if met else "**missed**"


def verdicts(results, name):
    """For one of glassgpt's precisions: the row, its figure, its target and whether that is met."""
    rows = results["rows"]
    if figures := rows.get("quality", {}).get(name):
        yield "quality", *quality_verdict(figures, name)
    for key, row in ROWS.items():
        speeds = {engine: median(rates) for engine, rates in rows.get(key, {}).get("rates", {}).items()}
        factor, group = row.target(name)
        if results["avx2"]:
            factor = 1  # there the aim is to stay ahead
        peers = [engine for engine in speeds if group in ENGINES[engine].groups]
        if name in speeds and peers:
            best = max(peers, key=speeds.get)
            ratio = speeds[name] / speeds[best]
            yield row.title, f"{ratio:.2f}× {ENGINES[best].label}", f"{factor}× {group}", ratio >= factor
    if peak := rows.get("memory", {}).get(name):
        scale = max(1, results["parameters"] / GPT2_PARAMETERS)
        target = f"{MEMORY_TARGETS[name]} MB" + (f" × {scale:.2f}, for the model's size" if scale > 1 else "")
        yield "peak memory", f"{peak:,.0f} MB", target, peak <= MEMORY_TARGETS[name] * scale
    if times := rows.get("startup", {}).get(name):
        ours, theirs = median(times), median(rows["startup"]["hf-f32"])
        measured = f"{theirs / ours:.2f}× transformers ({ours:.2f} s against {theirs:.2f} s)"
        yield "predict, start to exit", measured, f"{STARTUP_TARGET}× transformers", theirs / ours >= STARTUP_TARGET
    if first := rows.get("first-run", {}).get(name):
        yield "first run", f"{first:.0f} s", f"{FIRST_RUN_TARGET} s", first < FIRST_RUN_TARGET


def quality_verdict(figures, name):
    kl, same, change, error, texts = quality_cells(figures)
    if name == "exact":
        met = figures["largest_error"] <= 0.001 and figures["same_greedy_texts"] == figures["greedy_texts"]
        return f"largest error {error}; {texts} greedy texts the same", "0.001; all", met
    met = figures["kl"] <= 0.002 and figures["same"] >= 0.97 and abs(figures["perplexity_change"]) <= 0.005
    return f"KL {kl}; same {same}; perplexity {change}", "0.002; 97%; ±0.5%", met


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
    row = rows.get(key, {"rates": {}, "heat": {}})
    return median(row["rates"][name]) if name in row["rates"] else row["heat"].get(name)


def speed_cell(rows, key, name):
    value, rates = speed(rows, key, name), rows[key]["rates"].get(name)
    if not rates:
        return f"{value:,.0f}†" if value else ""
    return f"{value:,.0f} ({min(rates):,.0f}–{max(rates):,.0f})" if len(rates) > 1 else f"{value:,.0f}"


def speed_tables(rows):
    keys = [key for key in ROWS if key in rows]
    if not keys:
        return
    yield "Tokens a second: median (range). † From a short heat; only peers that could be the best went on."
    alone = [key for key in keys if key.startswith(("decode", "late"))]
    for group in (alone, [key for key in keys if key not in alone]):
        lines = ([entry.label, *(speed_cell(rows, key, name) for key in group)] for name, entry in ENGINES.items())
        yield table(["Engine", *(ROWS[key].title for key in group)], (line for line in lines if any(line[1:])))
    if sentences := rows.get("sentences"):
        yield (
            f"Sentences come {sentences['sentences']:,} to a call, in no order. {mean(sentences['padding']):.0%} of "
            "what transformers reads is padding, most of which a caller could save by sorting them by length."
        )


def engine_table(results):
    rows, lines = results["rows"], []
    for name, entry in ENGINES.items():
        figures, peak = rows.get("quality", {}).get(name), rows.get("memory", {}).get(name)
        rate = speed(rows, "decode", name)
        cells = [
            *(quality_cells(figures) if figures else [""] * 5),
            f"{peak:,.0f}" if peak else "",
            f"{rate * results['parameters'] * entry.weight_bytes / rows['decode']['bandwidth']:.0%}" if rate else "",
        ]
        if any(cells):
            lines.append([entry.label, *cells])
    header = ["Engine", "KL", "Same top token", "Perplexity", "Largest error", "Same greedy text", "Peak MB"]
    text = table([*header, "Bandwidth"], lines)
    if "decode" in rows:
        text += (
            "\n\nBandwidth is decode speed × the weights' size, as a share of the "
            f"{rows['decode']['bandwidth'] / 1e9:.0f} GB/s that these threads read. It passes 100% where an engine "
            "does not read every weight for every token."
        )
    return text


def draw(results, path):
    """Speed against quality."""
    from matplotlib.figure import Figure

    rows = results["rows"]
    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()
    taken = []
    for name, figures in rows["quality"].items():
        if rate := speed(rows, "decode", name):
            entry, place = ENGINES[name], (max(figures["kl"], SMALLEST_KL), rate)
            colour, weight = ("#c2410c", "bold") if entry.ours else ("#475569", "normal")
            axes.scatter(*place, s=70 if entry.ours else 35, color=colour, zorder=2)
            text = {"color": colour, "weight": weight, "size": 9, "va": "center"}
            crowded = any(0.1 < kl / place[0] < 10 and 0 <= other - rate < 0.15 * rate for kl, other in taken)
            axes.annotate(f"{entry.label}, {rate:.0f}", place, (8, -7 * crowded), textcoords="offset points", **text)
            taken.append(place)
    axes.set(xscale="log", xlim=(SMALLEST_KL / 2, 100), ylim=(0, axes.get_ylim()[1] * 1.05))
    axes.set_xlabel("KL divergence from float32 (left is better; less than 10⁻⁶ is drawn at 10⁻⁶)")
    axes.set_ylabel("tokens a second, default sampling")
    axes.set_title(f"{results['model']} on {machine(results)}")
    axes.grid(color="#e2e8f0")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)
