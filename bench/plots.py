"""Latency and bandwidth by size, and goodput by loss. Points are medians; bars span all the rounds."""
from pathlib import Path
from statistics import median
from typing import Any, Mapping, Sequence

from matplotlib.figure import Figure

from figures import KIB, MIB
from measures import BANDWIDTH_SIZES, LATENCY_SIZES, LOSSES

Samples = Mapping[str, list[float]]
COLOURS = {"uroce": "#c2410c", "UCX": "#1d4ed8", "libfabric": "#4b5563", "TID RDMA": "#c2410c", "plain RC": "#1d4ed8"}


def size_name(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB" if size >= KIB else f"{size} B"


def draw(axes: Any, samples: Samples, title: str, lines: Mapping[str, str], keys: Sequence[object],
         labels: Sequence[str]) -> None:
    for label, prefix in lines.items():
        series = [samples[f"{prefix}{key}"] for key in keys]
        spread = [[median(one) - min(one) for one in series], [max(one) - median(one) for one in series]]
        axes.errorbar(labels, [median(one) for one in series], spread, label=label, color=COLOURS[label], marker="o",
                      capsize=3)
    axes.set_title(title)
    axes.grid(alpha=0.3)
    axes.legend()


def two_panels(unit: str) -> tuple[Any, Any]:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = figure.subplots(1, 2)
    panels[0].set_ylabel(unit)
    return figure, panels


def write_plots(samples: Samples, folder: Path) -> None:
    links = (("Same host", "shm", "shm"), ("Wire (UDP against TCP)", "wire", "tcp"))

    figure, panels = two_panels("one-way latency, µs (lower is better)")
    for axes, (title, link, peer) in zip(panels, links):
        lines = {"uroce": f"{link}.send_lat.", "UCX": f"ucx_{peer}.lat.", "libfabric": f"libfabric_{peer}.lat."}
        draw(axes, samples, title, lines, LATENCY_SIZES, [size_name(size) for size in LATENCY_SIZES])
        axes.set_yscale("log")
    figure.savefig(folder / "latency.png")

    figure, panels = two_panels("bandwidth, GB/s")
    for axes, (title, link, peer) in zip(panels, links):
        lines = {"uroce": f"{link}.write_bw.", "UCX": f"ucx_{peer}.bw."}
        draw(axes, samples, title, lines, BANDWIDTH_SIZES, [size_name(size) for size in BANDWIDTH_SIZES])
        axes.set_ylim(bottom=0)
    figure.savefig(folder / "bandwidth.png")

    figure, panels = two_panels("goodput, GB/s")
    for axes, operation in zip(panels, ("write", "read")):
        lines = {"TID RDMA": f"tid.{operation}.loss_", "plain RC": f"plain.{operation}.loss_"}
        draw(axes, samples, f"1 MiB {operation.upper()}, by packets lost each way", lines, LOSSES,
             [f"{loss}%" for loss in LOSSES])
        axes.set_ylim(bottom=0)
    figure.savefig(folder / "loss.png")
