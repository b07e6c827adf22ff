"""Results as Markdown tables and as a chart."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from results import OURS, PEERS, Results, Row, summary

_TITLES = {
    "tuned": "Tuned",
    "untuned": "Untuned",
    "eager": "PyTorch",
    "compile": "torch.compile",
    "jax": "JAX",
}
_COLOURS = {"tuned": "#1f5fa8", "untuned": "#a9c7e8"}
_MISSING = "-"
_HALF = "float16"  # on tensor cores: outside the means, and the float32 limit does not apply


def markdown(results: Results) -> str:
    rows = results.rows
    header = ["Group", "Workload", *(f"{title}, ms" for title in _TITLES.values())]
    header += ["Tuned ratio", "Untuned ratio", "Peak MB", "Peer's peak MB", "Scratch", "Of limit"]
    groups = ["Group", *(f"{_TITLES[s]}: {what}" for s in OURS for what in ("mean", "worst"))]
    sections = [
        _table(header, [[row.group, f"`{name}`", *_cells(row)] for name, row in rows.items()], 2),
        _table(groups, [[name, *_means(members)] for name, members in _groups(results)], 1),
        "\n".join(f"- {note}" for note in _notes(results)),
    ]
    return "\n\n".join(sections) + "\n"


def chart(results: Results, path: Path) -> None:
    figure = Figure(figsize=(8, 1.4 + 0.3 * len(results.rows)), layout="constrained")
    axes, rows = figure.subplots(), list(results.rows.values())
    for side, shift in zip(OURS, (-0.2, 0.2), strict=True):
        ratios = {n + shift: ratio for n, row in enumerate(rows) if (ratio := row.ratio(side))}
        if ratios:
            lengths = [ratio - 1 for ratio in ratios.values()]
            bars = axes.barh(list(ratios), lengths, 0.4, 1, color=_COLOURS[side], label=side)
            axes.bar_label(bars, list(map(_ratio, ratios.values())), padding=2, fontsize=7)
            figure.legends.clear()
            figure.legend(loc="outside lower right", ncols=2, frameon=False)
    for n, row in enumerate(rows):
        if n == 0 or row.group != rows[n - 1].group:
            axes.axhline(n - 0.5, color="0.85", linewidth=0.8)
            axes.text(1.01, n, row.group, transform=axes.get_yaxis_transform(), va="center")
    axes.axvline(1, color="0.2", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.use_sticky_edges = False
    axes.margins(x=0.1)
    axes.set_yticks(range(len(rows)), list(results.rows))
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title("Training step: speed-up over the fastest of PyTorch, torch.compile and JAX")
    axes.title.set_fontsize(10)
    axes.set_xlabel(" and ".join(sorted({row.device for row in rows})), fontsize=8)
    figure.savefig(path, dpi=150)


def _cells(row: Row) -> list[str]:
    peer, ours = row.best_peer, next(iter(row.timed(OURS).items()), None)
    times = {side: _figure(1e3 * seconds) for side, seconds in row.timed(_TITLES).items()}
    if peer:
        times[peer] = f"**{times[peer]}**"
    cells = [times.get(side, _MISSING) for side in _TITLES] + [_ratio(row.ratio(s)) for s in OURS]
    peer_peak = _figure(row.sides[peer].peak_bytes / 1e6) if peer else _MISSING
    if ours is None:
        return [*cells, _MISSING, peer_peak, _MISSING, _MISSING]
    peak, (least, limit) = row.sides[ours[0]].peak_bytes, row.limit
    scratch = max(peak - row.output_bytes, 0) / (row.input_bytes + row.output_bytes)
    share = _MISSING if row.group in (_HALF, "ragged") else f"{least / ours[1]:.0%} {limit}"
    return [*cells, _figure(peak / 1e6), peer_peak, f"{scratch:.2f}x", share]


def _groups(results: Results) -> list[tuple[str, list[Row]]]:
    groups: dict[str, list[Row]] = {}
    rows = [row for row in results.rows.values() if row.group != _HALF]
    for row in rows:
        groups.setdefault(row.group, []).append(row)
    if len(groups) > 1:
        groups["all"] = rows
    return [(f"{name} ({len(members)})", members) for name, members in groups.items()]


def _means(rows: Sequence[Row]) -> Iterator[str]:
    for side in OURS:
        mean, worst, count = summary(rows, side) or (None, None, len(rows))
        yield _ratio(mean) + (f" (only {count})" if count < len(rows) else "")
        yield _ratio(worst)


def _notes(results: Results) -> Iterator[str]:
    rates = {row.device: row.fmas_per_second for row in results.rows.values()}
    for device, rate in rates.items():
        speeds = [r.bytes_per_second / 1e9 for r in results.rows.values() if r.device == device]
        yield (
            f"{device}: {2 * rate / 1e9:.0f} GFLOP/s, and {min(speeds):.0f} to "
            f"{max(speeds):.0f} GB/s at the workloads' sizes."
        )
    yield ", ".join(f"{name} {version}" for name, version in results.versions.items()) + "."
    yield (
        "Ratios are against the fastest peer, in bold; means are geometric. Peak memory is results "
        "and scratch, and scratch is given in sizes of the inputs and results."
    )
    for name, row in results.rows.items():
        for side in (*OURS, *PEERS):
            if side in row.sides and row.sides[side].note:
                yield f"`{name}`, {_TITLES[side]}: {row.sides[side].note}."
        if row.group == _HALF and (cublas := row.seconds("eager")):
            for side, seconds in row.timed(OURS).items():
                yield f"`{name}`, {side}: {_ratio(cublas / seconds)} the speed of torch.matmul."


def _table(header: Sequence[str], body: Sequence[Sequence[str]], labels: int) -> str:
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    rule = ["-" * (width - 1) + ("-" if n < labels else ":") for n, width in enumerate(widths)]
    aligned = (
        [f"{cell:{'<' if n < labels else '>'}{widths[n]}}" for n, cell in enumerate(cells)]
        for cells in (header, rule, *body)
    )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in aligned)


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _ratio(ratio: float | None) -> str:
    return _MISSING if ratio is None else f"{ratio:.{1 if ratio >= 10 else 2}f}x"
