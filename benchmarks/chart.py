"""Draw gpupool's ratio to its best peer, for each row in the files that `--json` wrote. It needs matplotlib.

python -m benchmarks.chart "2 cores=small.json" "H100=gpu.json" --output docs/benchmarks.svg
"""

from __future__ import annotations

import argparse
import json
import pathlib

from benchmarks.harness import Row

_WINS, _LOSES = "#2a7ab9", "#d1622b"


def read_ratios(path: str) -> dict[str, tuple[str, float]]:
    """The best peer and the ratio, by title. `--json` appends, so a row's latest run counts."""
    records = map(json.loads, pathlib.Path(path).read_text().splitlines())
    rows = (Row(record["title"], record["unit"], record["values"]) for record in records)
    return {row.title: best for row in rows if (best := row.advantage())}


def draw(groups: dict[str, dict[str, tuple[str, float]]], output: str) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    everything = [ratio for rows in groups.values() for _, ratio in rows.values()]
    figure = Figure(figsize=(10, 0.8 + 0.26 * len(everything) + 0.4 * len(groups)), layout="constrained")
    heights = [len(rows) for rows in groups.values()]
    panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, (label, rows) in zip(panels, groups.items(), strict=True):
        for title, (peer, ratio) in rows.items():
            panel.barh(title, ratio - 1, left=1, color=_WINS if ratio >= 1 else _LOSES)
            text = f"{ratio:.3g}\N{MULTIPLICATION SIGN} {peer}"
            panel.annotate(text, (max(1, ratio), title), (4, 0), textcoords="offset points", va="center", size=8)
        panel.set(xscale="log", xlim=(min(1, *everything) / 1.5, max(1, *everything) * 12))
        panel.set_ylim(len(rows) - 0.4, -0.6)
        panel.set_title(label, loc="left", weight="bold", size=10)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.xaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")
        panel.xaxis.set_minor_formatter("")
        panel.tick_params(labelsize=8)
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("gpupool against the best peer (above 1, gpupool is better)", size=9)
    # Real text, and no date or random ids, so that the same figures give the same small file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gpupool"}):
        figure.savefig(output, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="+", metavar="[LABEL=]FILE", help="each file gets a panel")
    parser.add_argument("-o", "--output", default="benchmarks.svg")
    arguments = parser.parse_args()
    groups: dict[str, dict[str, tuple[str, float]]] = {}
    for argument in arguments.files:
        label, _, path = argument.rpartition("=")
        try:
            ratios = read_ratios(path)
        except (OSError, ValueError, KeyError) as error:
            parser.error(f"cannot read {path} as the output of `python -m benchmarks --json`: {error!r}")
        if not ratios:
            parser.error(f"{path} has no row with a peer")
        groups.setdefault(label or pathlib.Path(path).stem, {}).update(ratios)
    draw(groups, arguments.output)


if __name__ == "__main__":
    main()
