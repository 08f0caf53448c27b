"""Time our `prepare` beside stock's, and check that both give the same graph.

python -m benchmarks.speed [--quick] [--tables NAME ...] [--json FILE] [--plot FILE]
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from harness.backends.quantizers import BACKENDS
from harness.judges.sides import pipeline
from harness.models.small import architecture
from harness.table import table
from torchao_pt2e_fix.observing.copying import copy_model

from .machine import machine
from .measure import ONCE, Contest, Schedule, exponent, huge, peak_megabytes
from .workloads import SHAPES, fan_out, in_place_blocks

Row = dict[str, Any]
ALL = ["stock", "ours", "floor"]


def _versus(name: str, build: Any, wanted: float, schedule: Schedule) -> Row:
    times = schedule.mean_seconds(Contest(build, ["stock", "ours"]).runs)
    return {"table": "versus", "work": name, **times, "wanted": wanted}


def _model(name: str, title: str, layers: int, wanted: float, schedule: Schedule) -> Row:
    """`prepare` alone on copies of one annotated graph."""
    net, inputs = architecture(name, layers)
    backend, annotated = BACKENDS["xnnpack"], []

    def keep(model: Any, *_: Any, **__: Any) -> Any:
        annotated.append(model)
        return model

    pipeline(keep)(backend.export(net, inputs), backend.quantizer())
    return _versus(title, partial(copy_model, annotated[0], shares_weights=True), wanted, schedule)


def _growth(shape: str, sizes: list[int], stock_sizes: list[int], schedule: Schedule) -> Row:
    build = SHAPES[shape]
    runs: dict[tuple[str, int], Callable[[], float]] = {}
    for size in sorted({*sizes, *stock_sizes}):
        contest = Contest(partial(build, size), ALL if size in stock_sizes else ALL[1:])
        runs |= {(side, size): run for side, run in contest.runs.items()}
    times: dict[str, dict[int, float]] = {side: {} for side in ALL}
    for (side, size), seconds in schedule.mean_seconds(runs).items():
        times[side][size] = seconds
    # The margin to the floor is small, so those two take many short turns.
    close = schedule.in_short_turns().mean_seconds({x: runs[x, sizes[1]] for x in ALL[1:]})
    memory = {size: peak_megabytes("ours", build(size)) for size in sizes[:3]}
    at = stock_sizes[1] if stock_sizes else sizes[0]  # Tracing makes stock very slow.
    peaks = {side: peak_megabytes(side, build(at)) for side in (ALL[:2] if stock_sizes else [])}
    return {
        "table": "growth",
        "work": shape,
        "times": times,
        "time_exponent": exponent({size: times["ours"][size] for size in sizes}),
        "stock_exponent": exponent(times["stock"]) if stock_sizes else None,
        "floor_ratio": close["ours"] / close["floor"],
        "memory_exponent": exponent(memory),
        "megabytes": {"ops": at, **peaks},
    }


def _huge(shape: str, ops: int) -> Row:
    # A spawned child starts with its parent's resident peak. A fork server's child does not.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([])
    with context.Pool(1) as pool:
        return {"table": "huge", "work": f"{shape}, {ops:,} ops", **pool.apply(huge, (shape, ops))}


def _jobs(quick: bool, schedule: Schedule) -> dict[str, list[Callable[[], Row]]]:
    """The rows of each table."""
    ops, consumers, blocks, many = (100, 50, 5, 2000) if quick else (4000, 900, 20, 100_000)
    chains = list(SHAPES)[:3]
    jobs: list[Callable[[], Row]] = [
        partial(_versus, f"{shape}, {ops:,} ops", partial(SHAPES[shape], ops), wanted, schedule)
        for shape, wanted in zip(chains, (15, 25, 25), strict=True)
    ]
    for title, build, wanted in [
        (f"one tensor, {consumers} consumers", partial(fan_out, consumers), 25),
        (f"cat and {blocks} in-place blocks", partial(in_place_blocks, blocks), 1),
    ]:
        jobs.append(partial(_versus, title, build, wanted, schedule))
    models = [
        ("llama", "Llama, 32 layers", 32, 8),
        ("llama", "Llama, 80 layers", 80, 15),
        ("resnet-50", "ResNet-50", 0, 1),
        ("bert-base", "BERT-base", 0, 1),
    ]
    for model in [("llama", "Llama, 1 layer", 1, 1)] if quick else models:
        jobs.append(partial(_model, *model, schedule))
    sizes = [50, 100, 200] if quick else [2000, 4000, 8000, 20_000]
    # Stock recurses past 1,000 consumers, and doubles its time with each in-place block.
    reach = dict.fromkeys(chains, [ops // 8, ops // 4, ops // 2])
    reach["one tensor, many consumers"] = [consumers // 4, consumers // 2, consumers]
    return {
        "versus": jobs,
        "growth": [partial(_growth, x, sizes, reach.get(x, []), schedule) for x in SHAPES],
        "huge": [partial(_huge, shape, many) for shape in (chains[:1] if quick else SHAPES)],
    }


def _misses(row: Row) -> list[str]:
    if row["table"] == "versus":
        checks = {f"{row['wanted']}× stock": row["stock"] / row["ours"] >= row["wanted"]}
    elif row["table"] == "huge":
        checks = {"4 GB": row["gigabytes"] <= 4}
    else:
        peaks = row["megabytes"]
        checks = {
            "time exponent 1.2": row["time_exponent"] <= 1.2,
            "memory exponent 1.2": row["memory_exponent"] <= 1.2,
            "1.8× the floor": row["floor_ratio"] <= 1.8,
            "stock's memory": "stock" not in peaks or peaks["ours"] <= peaks["stock"],
        }
    return [f"{row['work']}: {target}" for target, met in checks.items() if not met]


def _pair(values: Row | None, digits: int = 1) -> str:
    if not values or "stock" not in values:
        return ""
    return f"{values['stock']:.{digits}f} / {values['ours']:.{digits}f}"


_COLUMNS: dict[str, dict[str, Callable[[Row], str]]] = {
    "versus": {
        "Stock (s)": lambda r: f"{r['stock']:.3f}",
        "Ours (s)": lambda r: f"{r['ours']:.3f}",
        "Times faster": lambda r: f"{r['stock'] / r['ours']:.1f}",
        "Target": lambda r: str(r["wanted"]),
    },
    "growth": {
        "Time exponent": lambda r: f"{r['time_exponent']:.2f}",
        "Stock's": lambda r: f"{r['stock_exponent']:.2f}" if r["stock_exponent"] else "",
        "Ours ÷ floor": lambda r: f"{r['floor_ratio']:.2f}",
        "Memory exponent": lambda r: f"{r['memory_exponent']:.2f}",
        "Peak MB, stock / ours": lambda r: _pair(r["megabytes"]),
    },
    "huge": {
        "Ours (s)": lambda r: f"{r['ours']:.1f}",
        "Whole process (GB)": lambda r: f"{r['gigabytes']:.2f}",
    },
}


def _plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3 * len(rows), 3.2), layout="constrained")
    for axes, row in zip(figure.subplots(1, len(rows), sharey=True), rows, strict=True):
        for side, style in zip(ALL, ("C3s-", "C0o-", "C7.--"), strict=True):
            axes.loglog(
                list(row["times"][side]), list(row["times"][side].values()), style, label=side
            )
        axes.set(title=row["work"], xlabel="ops")
        axes.tick_params(axis="x", which="minor", labelbottom=False)
    figure.axes[0].set(ylabel="CPU seconds")
    figure.axes[0].legend()
    figure.savefig(path, dpi=90)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes; times are not judged")
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 21), metavar="N")
    parser.add_argument("--tables", nargs="+", choices=list(_COLUMNS), default=list(_COLUMNS))
    parser.add_argument("--json", type=Path, default=Path("build/speed.json"))
    parser.add_argument("--plot", type=Path, default=Path("build/speed.png"))
    args = parser.parse_args()
    for path in (args.json, args.plot):
        path.parent.mkdir(parents=True, exist_ok=True)
    rows = []
    jobs = _jobs(args.quick, ONCE if args.quick else Schedule(args.repeats))
    for job in tqdm([job for name in args.tables for job in jobs[name]], unit="case"):
        rows.append(job())
        args.json.write_text(json.dumps({"machine": machine(), "rows": rows}, indent=1))
    print(machine(), end="\n\n")
    for name in args.tables:
        columns = _COLUMNS[name]
        cells = [[r["work"], *(f(r) for f in columns.values())] for r in rows if r["table"] == name]
        print(table(["Work", *columns], cells), end="\n\n")
    if "growth" in args.tables:
        _plot([row for row in rows if row["table"] == "growth"], args.plot)
    misses = [] if args.quick else [miss for row in rows for miss in _misses(row)]
    print(
        *(f"Target missed: {miss}" for miss in misses),
        f"Wrote {args.json}",
        sep="\n",
    )
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
