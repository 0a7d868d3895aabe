"""PNG charts of an evaluation report, shared by the HTML report and RuleExplorer."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from hypercombiner.data.modalities import get_display_name
from hypercombiner.data.volume import Array, Volume
from hypercombiner.evaluation.match_table import describe_area
from hypercombiner.evaluation.metrics import METRICS
from hypercombiner.evaluation.plan import GRID_STEPS
from hypercombiner.evaluation.report import EvaluationReport, RuleScore
from hypercombiner.rules import LinearMixture

SIZE_INCHES, DPI = (4.4, 3.8), 100
PROFILE_COLOURS = HEADLINE_COLOUR, BASELINE_COLOUR = "#c2410c", "#1d2329"
FAMILY_COLOURS = {"mixture": "#2563eb", "stacking": "#16a34a", "table": "#a855f7"}
UNCERTAINTY_COLOURS = LinearSegmentedColormap.from_list("uncertainty", ["#facc1500", "#facc15c0"])
"""Yellow, to differ from the green and red outlines."""

type Marker = tuple[float, float, RuleScore]


@dataclass(frozen=True)
class Chart:
    png: bytes
    markers: Sequence[Marker] = ()
    """The position of each plotted rule, in pixels from the top left."""

    def find_rule_at(self, x: float, y: float, radius: float = 14) -> RuleScore | None:
        """Return the nearest rule within `radius` pixels. Of coincident ones, return the highest-ranked."""
        distances = [np.hypot(x - marker[0], y - marker[1]) for marker in self.markers]
        is_near = min(distances, default=np.inf) <= radius
        return self.markers[int(np.argmin(distances))][2] if is_near else None


def plot_simplex(report: EvaluationReport, metric: str, area: str) -> Chart:
    """Plot the paper's Figure 5. With four inputs, a cell shows the best mixture with its two weights."""
    axes, sign = _create_axes(f"{METRICS[metric].title}, {describe_area(area)}"), METRICS[metric].sign
    image, scores = np.full((GRID_STEPS + 1, GRID_STEPS + 1), np.nan), {}
    for score in report.rules:
        value, rule = (score.choosing or score.reported)[area][metric], score.rule.peripheral
        if isinstance(rule, LinearMixture) and value is not None:
            x, y = (round(weight * GRID_STEPS) for weight in (*rule.alpha, 0)[:2])
            if (x, y) not in scores or sign * value > sign * image[y, x]:
                image[y, x], scores[x, y] = value, score
    if not scores:
        return _render_undefined(axes, metric, area)
    steps = np.linspace(0, 1, GRID_STEPS + 1)
    axes.figure.colorbar(axes.pcolormesh(steps, steps, image, cmap="viridis" if sign > 0 else "viridis_r"))
    best = np.divide(max(scores, key=lambda cell: sign * image[cell[::-1]]), GRID_STEPS)
    axes.plot(*best, "*", color=HEADLINE_COLOUR, markersize=12, markeredgecolor="white")
    first, second, *others = (*map(get_display_name, report.inputs), "")
    axes.set(xlabel=f"Weight of {first}", ylabel=second and f"Weight of {second}")
    if any(others):
        note = f"Remaining weight:\n{' and '.join(filter(None, others))}"
        axes.text(0.97, 0.97, note, transform=axes.transAxes, ha="right", va="top", parse_math=False)
    return _render_chart(axes, [(x / GRID_STEPS, y / GRID_STEPS, score) for (x, y), score in scores.items()])


def plot_ablation(report: EvaluationReport, metric: str, area: str) -> Chart:
    """Plot the paper's Table 4, with intervals for the ranking metric and area."""
    axes, scores = _create_axes("Modality ablation"), [ablation.score for ablation in report.availability]
    values = [score.reported[area][metric] for score in scores]
    if all(value is None for value in values):
        return _render_undefined(axes, metric, area)
    rows, widths = range(len(scores)), [value or 0 for value in values]
    names = [" + ".join(map(get_display_name, ablation.inputs)) for ablation in report.availability]
    axes.barh(rows, widths, color=["#93b4f5"] * (len(scores) - 1) + ["#f2a37e"])
    axes.set_yticks(rows, names, parse_math=False)
    ends = list(widths)
    for row, score in enumerate(scores):
        low, high = score.estimate.low, score.estimate.high
        if (metric, area) == (report.metric, report.area) and low is not None and high is not None:
            axes.plot([low, high], [row, row], color=BASELINE_COLOUR, linewidth=1.2)
            ends[row] = max(high, ends[row])
        text = METRICS[metric].format_value(values[row])
        axes.annotate(text, (ends[row], row), (4, 0), textcoords="offset points", va="center")
    axes.set(xlabel=f"{METRICS[metric].title}, {describe_area(area)}", xlim=(0, 1.25 * (max(ends) or 1)))
    axes.invert_yaxis()
    return _render_chart(axes, list(zip(widths, rows, scores, strict=True)))


def plot_precision_recall(report: EvaluationReport, area: str) -> Chart:
    """Plot each rule at its threshold, and the curves of the headline rule and the `pirads` preset."""
    axes = _create_axes(f"Lesion detection, {describe_area(area)}")

    def get_markers(scores: Sequence[RuleScore]) -> list[Marker]:
        points = ((it.reported[area]["recall"], it.reported[area]["precision"], it) for it in scores)
        return [(x, y, score) for x, y, score in points if x is not None and y is not None]

    markers, profile_markers = get_markers(report.rules), get_markers([it.score for it in report.profiles])
    if not markers and not profile_markers:
        return _render_undefined(axes, "recall", area)
    for family, colour in FAMILY_COLOURS.items():
        if points := [(x, y) for x, y, score in markers if score.family == family]:
            xs, ys = np.transpose(points)
            axes.scatter(xs, ys, 14, colour, alpha=0.45, linewidths=0, label=f"{family} rules")
    for profile, colour in zip(report.profiles, PROFILE_COLOURS, strict=False):
        axes.plot(*np.reshape(profile.curves[area], (-1, 2)).T, color=colour, linewidth=1)
        for x, y, score in get_markers([profile.score]):
            axes.plot(x, y, "*", color=colour, markersize=13, label=score.display_name)
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(-0.04, 1.04), ylim=(-0.04, 1.04))
    axes.legend(fontsize=8, framealpha=0.6)
    return _render_chart(axes, profile_markers + markers)


def plot_froc(report: EvaluationReport, area: str) -> Chart:
    axes = _create_axes(f"PI-CAI FROC, {describe_area(area)}")
    if not report.headline.froc[area]:
        return _render_undefined(axes, "froc", area)
    x_max = 1.05 * max(1, *(x for profile in report.profiles for x, _ in profile.froc[area]))
    # The baseline is dashed because the two curves often coincide.
    for profile, colour, style in zip(report.profiles, PROFILE_COLOURS, ("-", "--"), strict=False):
        if points := profile.froc[area]:
            xs, ys = np.transpose([*points, (x_max, points[-1][1])])
            axes.step(xs, ys, style, where="post", color=colour, label=profile.score.display_name)
    axes.set(xlabel="False positives per case", xlim=(-0.02 * x_max, x_max))
    axes.set(ylabel="Sensitivity", ylim=(-0.04, 1.04))
    axes.legend(fontsize=8)
    return _render_chart(axes)


def plot_uncertainty_overlay(image: Volume, uncertainty: Array, predicted: Array, truth: Array) -> Chart:
    """Show the slice of a canonical `image` with the most true lesion, or else the most uncertainty."""
    index = int((truth if truth.any() else uncertainty).sum(axis=(1, 2)).argmax())
    axes, (_, height, width) = _create_axes(""), image.grid.spacing
    black, white = np.quantile(image.array, [0.002, 0.995])
    axes.imshow(image.array[index], "gray", vmin=black, vmax=white, aspect=height / width)
    overlay = axes.imshow(uncertainty[index], UNCERTAINTY_COLOURS, vmin=0, vmax=1, aspect=height / width)
    axes.figure.colorbar(overlay, label="Uncertainty", shrink=0.8)
    for mask, colour in ((truth[index], "#4ade80"), (predicted[index], "#ff453a")):
        if mask.any():
            axes.contour(mask, [0.5], colors=colour, linewidths=1.2)
    for x, side in ((0.04, "R"), (0.96, "L")):
        axes.text(x, 0.5, side, color="white", transform=axes.transAxes, ha="center", backgroundcolor="black")
    axes.set_axis_off()
    return _render_chart(axes)


def _create_axes(title: str) -> Axes:
    axes = Figure(SIZE_INCHES, DPI, layout="constrained").add_subplot()
    axes.set_title(title, fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _render_undefined(axes: Axes, metric: str, area: str) -> Chart:
    axes.set_axis_off()
    text = f"Undefined: {METRICS[metric].explain_undefined(area)}."
    axes.text(0.5, 0.5, text, ha="center", va="center", wrap=True, transform=axes.transAxes)
    return _render_chart(axes)


def _render_chart(axes: Axes, markers: Sequence[Marker] = ()) -> Chart:
    """Render the figure, and convert `markers` from data coordinates to pixels."""
    figure, png = axes.figure, io.BytesIO()
    assert isinstance(figure, Figure)
    FigureCanvasAgg(figure).print_figure(png, DPI, format="png")
    pixels = axes.transData.transform(np.reshape([marker[:2] for marker in markers], (-1, 2))).tolist()
    pairs = zip(pixels, markers, strict=True)
    return Chart(png.getvalue(), [(x, figure.bbox.height - y, marker[2]) for (x, y), marker in pairs])
