"""The collector and its peers in turn, in one run: steps a second, and the ratios between them.

Writes `throughput.json`, `throughput.md` and `throughput.png` under `--out`.
"""

import argparse
import json
import os
import statistics
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks import pipeline
from benchmarks.peers import REQUIREMENTS, Peer
from benchmarks.scale import wire_bytes, write_seconds
from benchmarks.workloads import Case, length, load

CASES = [
    Case("small", True, 5000),
    Case("small", False, 20_000),
    Case("tokens", False, 25_000),
    Case("Breakout", True, 400),
    Case("Breakout", False, 400),
    Case("one Breakout", True, 150),
    Case("one Breakout", False, 150),
    Case("MsPacman", True, 150),
    Case("MsPacman", False, 150),
    Case("noise", True, 24),
    Case("noise", False, 24),
]
OURS = {"ZMQ learner": "zmq", "Arrow files": "arrow", "NATS learner": "nats"}
_DISK_BOUND = ("small, whole", "tokens, whole")  # these also get the disk as a yardstick
_SECONDS = 1.2  # a peer gets no more episodes than fill this, at its own pace

Rates = dict[str, dict[str, list[float]]]  # case -> contender -> steps a second, by round


def _steps(case: Case) -> int:
    return length(load(case.workload)[0]) * case.episodes


def _sized(case: Case, peer: Peer) -> Case:
    count = 2
    while (seconds := peer.seconds(replace(case, episodes=count))) < _SECONDS / 8:
        if (count := count * 4) >= case.episodes:
            return case
    return replace(case, episodes=min(case.episodes, max(2, int(count * _SECONDS / seconds))))


def measure(cases: list[Case], ours: list[str], peers: list[Peer], rounds: int) -> dict[str, Any]:
    rates: Rates = {}
    disk: dict[str, list[float]] = {}
    details: dict[str, dict[str, Any]] = {}
    for case in cases:
        row, steps = rates.setdefault(str(case), {}), _steps(case)
        sized = {peer: _sized(case, peer) for peer in peers}
        for _ in range(rounds):
            for name in ours:
                os.sync()  # what the last contender left unsynced is not this one's to write
                result = pipeline.run(case, OURS[name])
                row.setdefault(name, []).append(steps / result.seconds)
                details.setdefault(str(case), {})[name] = asdict(result) | {"steps": steps}
            for peer, its in sized.items():
                os.sync()
                row.setdefault(peer.name, []).append(_steps(its) / peer.seconds(its))
            if str(case) in _DISK_BOUND:
                seconds = write_seconds(wire_bytes(case), 8 << 20)
                disk.setdefault(str(case), []).append(steps / seconds)
        print(case, {name: round(statistics.median(r)) for name, r in row.items()}, flush=True)
    return {"steps_per_second": rates, "disk": disk, "details": details}


def _rate(value: float) -> str:
    return f"{value / 1e6:.2f}M" if value >= 1e6 else f"{value / 1e3:.3g}k"


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def _best(rates: Rates) -> dict[str, dict[str, float]]:
    """Medians. For pixels, each contender gets the faster of by step and whole."""
    best: dict[str, dict[str, float]] = {}
    for case, row in rates.items():
        merged = best.setdefault(case if case.startswith("small") else case.partition(",")[0], {})
        for name, values in row.items():
            merged[name] = max(merged.get(name, 0), statistics.median(values))
    return best


def _ratio_table(best: dict[str, dict[str, float]], names: list[str]) -> str:
    pairs = {
        "ZMQ learner / Reverb": ("ZMQ learner", "Reverb"),
        "Arrow files / the faster of TorchRL and Minari": ("Arrow files", "TorchRL", "Minari"),
    }
    pairs = {title: pair for title, pair in pairs.items() if set(pair) <= set(names)}
    rows = [
        [
            case,
            *(
                f"{row[ours] / max(row[peer] for peer in peers):.2f}"
                for ours, *peers in pairs.values()
            ),
        ]
        for case, row in best.items()
    ]
    return "\n" + _markdown(["ratio", *pairs], rows) if pairs else ""


def tables(report: dict[str, Any]) -> str:
    rates: Rates = report["steps_per_second"]
    names = list(next(iter(rates.values())))
    cells = [
        [case]
        + [f"{_rate(statistics.median(v))} ({_rate(min(v))}-{_rate(max(v))})" for v in row.values()]
        for case, row in rates.items()
    ]
    text = _markdown(["steps/s: median (range)", *names], cells)
    text += _ratio_table(_best(rates), names)
    if report["disk"] and "ZMQ learner" in names:
        disk = {case: statistics.median(values) for case, values in report["disk"].items()}
        rows = [
            [case, _rate(rate), f"{statistics.median(rates[case]['ZMQ learner']) / rate:.2f}"]
            for case, rate in disk.items()
        ]
        text += "\n" + _markdown(["steps/s", "write + fdatasync", "ZMQ learner / that"], rows)
    roles = ("actor", "collector", "learner")
    costs = [
        [
            case,
            " / ".join(f"{1e6 * run['cpu_seconds'][role] / run['steps']:.3g}" for role in roles),
            " / ".join(f"{run['peak_mib'][role]:.0f}" for role in roles),
            " / ".join(f"{value:.0f}" for value in run["latency_ms"]),
        ]
        for case, row in report["details"].items()
        if (run := row.get("ZMQ learner"))
    ]
    header = ["actor / collector / learner", "CPU µs a step", "peak MiB", "latency ms, p50 / p99"]
    return text + "\n" + _markdown(header, costs)


def chart(rates: Rates, path: Path) -> None:
    from matplotlib.figure import Figure

    best = _best(rates)
    figure = Figure(figsize=(10, 1.7 * ((len(best) + 1) // 2) + 0.4), layout="constrained")
    figure.suptitle("Steps a second. Only the collector (blue) syncs to disk.")
    for place, (case, row) in enumerate(best.items(), 1):
        axes = figure.add_subplot((len(best) + 1) // 2, 2, place, title=case, xticks=[])
        colours = ["#2563a8" if name in OURS else "#a3a3a3" for name in row]
        bars = axes.barh(list(row), list(row.values()), color=colours)
        axes.bar_label(bars, list(map(_rate, row.values())), padding=3)
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="check that our side runs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", nargs="+", default=[""], help="those that begin with this")
    parser.add_argument("--ours", nargs="*", default=list(OURS), choices=OURS)
    parser.add_argument("--peers", nargs="*", default=list(REQUIREMENTS), choices=REQUIREMENTS)
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    arguments = parser.parse_args()
    cases = [case for case in CASES if str(case).startswith(tuple(arguments.cases))]
    if arguments.tiny:
        cases, arguments.peers, arguments.rounds = [Case("small", True, 20)], [], 1
    with ExitStack() as stack:
        peers = [stack.enter_context(closing(Peer(name))) for name in arguments.peers]
        report = measure(cases, arguments.ours, peers, arguments.rounds)
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "throughput.json").write_text(json.dumps(report, indent=1))
    (arguments.out / "throughput.md").write_text(tables(report))
    chart(report["steps_per_second"], arguments.out / "throughput.png")
    print(f"\n{tables(report)}")


if __name__ == "__main__":
    main()
