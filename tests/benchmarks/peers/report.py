"""The tables, and the plot."""

from figures import PHASES, disagreeing, gaps, tolerances
from roster import CONTESTANTS, MIB


def print_table(rows, text_columns=1):
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [
            cell.ljust(width) if i < text_columns else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        print("  " + "  ".join(cells).rstrip())
    print(flush=True)


def describe(job):
    place = f"{job.ranks} ranks x {job.threads} threads, {job.device}"
    if job.name == "adamw":
        return f"adamw: {job.parameters / 1e6:.0f}M parameters, {place}"
    return (
        f"{job.name}: {job.model} ({job.parameters / 1e6:.3g}M parameters, {job.tensors} tensors), "
        f"{job.micro_batch} x {job.seq_len} tokens, {'bf16' if job.bf16 else 'fp32'}, {place}"
    )


def print_contestants(results):
    job = results.job
    kinds = {"peak": "peak MiB", "over_idle": "over idle"}
    if job.device == "cuda":
        kinds["device"] = "on GPU"
    rows = [["", "ms", "quartiles", "forward", "backward", "step()", "/ floor", "faults"]]
    rows[0] += [*kinds.values(), "last loss"]
    for name in results.names():
        total, over_floor = results.figure(name, "total"), results.ratio(name, "floor")
        loss = results.runs(name)[0].steps[-1]["loss"]
        rows.append(
            [
                name,
                f"{1e3 * total.median:.1f}",
                f"{1e3 * total.low:.0f}-{1e3 * total.high:.0f}",
                *(f"{1e3 * results.figure(name, phase).median:.1f}" for phase in PHASES),
                f"{over_floor.median:.2f}" if over_floor else "",
                f"{results.figure(name, 'faults').median:.0f}",
                *(f"{results.memory(name, kind) / MIB:.0f}" for kind in kinds),
                "" if loss is None or name.startswith("floor") else f"{loss:.5f}",
            ]
        )
    if job.name == "adamw":
        rows = [row[:3] for row in rows]
    print(f"\n{describe(job)}; {job.rounds} rounds x {job.steps} steps\n")
    print_table(rows)
    for name, reason in results.left_out.items():
        print(f"  Left out {name}: {reason}")


def print_agreement(results):
    found, limits = gaps(results), tolerances(results.job)
    wrong = disagreeing(results)
    for name in wrong:
        loss, norm = found[name]
        print(f"  DIFFERENT TRAINING: {name} is off by {loss:.1e} in loss and {norm:.1e} in norm")
    if found:
        loss, norm = map(max, zip(*found.values(), strict=True))
        print(
            f"  {'Not all' if wrong else 'All'} agree at every step: losses to {loss:.1e} "
            f"(limit {limits[0]:g}), gradient norms to {norm:.1e} (limit {limits[1]:g}).\n"
        )


def print_rows(rows):
    table = [["", "", "median (quartiles)", "target", ""]]
    for row in rows:
        if row.ratio:
            target = f"{row.relation} {row.limit:g}" if row.relation else ""
            table.append([row.subject, row.what, str(row.ratio), target, row.verdict])
    if len(table) > 1:
        print_table(table, text_columns=3)


def plot(results, stem):
    """Writes a PNG and an SVG. Raises ImportError without matplotlib."""
    from matplotlib.figure import Figure

    names = results.names()
    figure = Figure(figsize=(11, 1.6 + 0.28 * len(names)), layout="constrained")
    figure.suptitle(describe(results.job), fontsize=10)
    times, memory = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
    ends = [0] * len(names)
    for phase, colour in zip(PHASES, ("#9ecae1", "#4292c6", "#f16913"), strict=True):
        spans = [1e3 * results.figure(name, phase).median for name in names]
        times.barh(names, spans, left=ends, color=colour, label=phase.replace("update", "step()"))
        ends = [end + span for end, span in zip(ends, spans, strict=True)]
    totals = [results.figure(name, "total") for name in names]
    lows, highs = [1e3 * each.low for each in totals], [1e3 * each.high for each in totals]
    times.hlines(names, lows, highs, color="black", label="quartiles of the whole")
    if "floor" in names:
        times.axvline(1e3 * totals[names.index("floor")].median, color="grey", linestyle=":")
    times.set_xlabel("median ms per step")
    times.set_ylim(len(names) - 0.4, -0.6)
    for label in times.get_yticklabels():
        if CONTESTANTS[label.get_text()].kind in ("tessera", "fused"):
            label.set_fontweight("bold")
    kinds = {"peak": ("peak", "#cccccc"), "over_idle": ("over the idle process", "#737373")}
    if results.job.device == "cuda":
        kinds = {"device": ("peak on the GPU", "#737373")}
    for kind, (label, colour) in kinds.items():
        sizes = [results.memory(name, kind) / MIB for name in names]
        memory.barh(names, sizes, color=colour, label=label)
    memory.set_xlabel("MiB per rank")
    figure.legend(loc="outside lower center", ncols=6, frameon=False)
    for suffix in ("png", "svg"):
        figure.savefig(f"{stem}.{suffix}", dpi=120)
