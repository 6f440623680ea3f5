"""One chart of our ratios to the fastest peer."""

from statistics import median

import matplotlib
from matplotlib.figure import Figure

from .contenders import OURS
from .workloads import CONNECTIONS, ROUTES, TASKS, WORKLOADS

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = {OURS: "#0072b2", "asyncpg": "#e69f00", "psycopg": "#009e73"}
ROUTE_COLOURS = dict(
    zip(ROUTES, ["#0072b2", "#009e73", "#e69f00", "#56b4e9", "#cc79a7"], strict=True)
)
INK = "#333333"


def draw(ratios, path):
    keys, routes = (list(dict.fromkeys(part)) for part in zip(*ratios, strict=True))
    height = 1.5 + len(keys) * (0.16 * len(routes) + 0.16)
    figure = Figure(figsize=(8.5, height), layout="constrained")
    axes = figure.subplots()
    step = 0.8 / len(routes)
    handles = []
    for index, route in enumerate(routes):
        places = [row - 0.4 + step * (index + 0.5) for row in range(len(keys))]
        rounds = [ratios[key, route] for key in keys]
        medians = [median(values) for values in rounds]
        style = {"color": ROUTE_COLOURS[route], "label": ROUTES[route]}
        handles.append(axes.barh(places, medians, step * 0.88, **style))
        axes.hlines(places, [*map(min, rounds)], [*map(max, rounds)], color=INK, linewidth=0.9)
        for place, middle, values in zip(places, medians, rounds, strict=True):
            axes.annotate(
                f"{middle:.2f}",
                (max(values), place),
                xytext=(4, 0),
                textcoords="offset points",
                va="center",
                fontsize=8,
                bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.3},
            )
    label = "the fastest peer = 1"
    handles.append(axes.axvline(1, color=INK, linewidth=1, linestyle="--", label=label))
    axes.set_yticks(range(len(keys)), [WORKLOADS[key].title for key in keys])
    axes.set_ylim(len(keys) - 0.5, -0.5)
    axes.set_xlim(0, axes.get_xlim()[1] * 1.05)
    axes.set_xlabel(
        f"trio_pgpool's throughput, relative to the fastest peer ({CONNECTIONS} connections, "
        f"by default {TASKS} tasks)\nBars: the median round. Lines: the lowest to the highest."
    )
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(handles=handles, loc="outside upper center", ncols=6, frameon=False, fontsize=9)
    # No date and no random ids, so that an SVG changes only with its figures.
    with matplotlib.rc_context({"svg.hashsalt": "trio_pgpool"}):
        figure.savefig(path, dpi=130, metadata={"Date": None})
