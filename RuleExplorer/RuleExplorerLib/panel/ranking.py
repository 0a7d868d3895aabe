"""The selectors of a metric and a zone, which the Cohort and Rules sections share."""

from collections.abc import Callable

from CombinerSegLib.panel import widgets
from hypercombiner.evaluation.match_table import AREAS, GLAND, describe_area
from hypercombiner.evaluation.metrics import METRICS


class RankingSelector:
    def __init__(self, on_selected: Callable[[], object] = lambda: None) -> None:
        self.metric_box, self.area_box = (widgets.create_combo_box(lambda _: on_selected()) for _ in range(2))
        self.layout = widgets.create_row(self.metric_box, self.area_box)
        self.set_ranking("dice", GLAND)

    @property
    def metric(self) -> str:
        return list(METRICS)[int(self.metric_box.currentIndex)]

    @property
    def area(self) -> str:
        return list(AREAS)[int(self.area_box.currentIndex)]

    def set_ranking(self, metric: str, area: str) -> None:
        """Select `metric` and `area` without calling `on_selected`."""
        metric_titles = [entry.title for entry in METRICS.values()]
        area_titles = [describe_area(name).capitalize() for name in AREAS]
        widgets.set_combo_box_items(self.metric_box, metric_titles, list(METRICS).index(metric))
        widgets.set_combo_box_items(self.area_box, area_titles, list(AREAS).index(area))
