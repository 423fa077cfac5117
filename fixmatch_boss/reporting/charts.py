"""Line charts of a run's training history and of its audit, in SVG coordinates from 0 to 100."""

from typing import Any

import numpy as np

Entry = dict[str, Any]
Series = dict[str, list[tuple[int, float]]]  # (step, value) points by line name
_MAX_POINTS, _MAX_LINES = 150, 100


def create_history_charts(entries: list[Entry]) -> list[dict[str, Any]]:
    """Return the template variables of each chart that the metrics `entries` have data for."""

    def collect_metrics(**line_names: str) -> Series:
        return {
            name: [(entry["step"], entry[key]) for entry in entries if key in entry]
            for key, name in line_names.items()
        }

    def collect_class_metric(key: str, normalize: bool = False) -> Series:
        series: Series = {}
        for entry in entries:
            total = max(1, sum(entry.get(key, {}).values())) if normalize else 1
            for name, value in list(entry.get(key, {}).items())[:_MAX_LINES]:
                points = series.setdefault(name, [])
                if value is not None:
                    points.append((entry["step"], value / total))
        return series

    charts = {
        "Accuracy": collect_metrics(accuracy="test", valid_accuracy="validation"),
        "Loss": collect_metrics(loss="total", labeled_loss="labeled"),
        "Pseudo-labels": collect_metrics(
            confidence="mean confidence", acceptance="acceptance rate"
        ),
        "Pseudo-labels by class": collect_class_metric("pseudo_labels", normalize=True),
        "Thresholds by class": collect_class_metric("thresholds"),
    }
    return [
        _create_chart(title, drawable)
        for title, series in charts.items()
        if (drawable := {name: points for name, points in series.items() if len(points) > 1})
    ]


def create_coverage_chart(audit: Entry) -> dict[str, Any] | None:
    """Return the template variables of precision or recall against coverage, if `audit` has them.

    `audit` is the content of audit/result.json.
    """
    if len(curve := audit.get("curve", [])) < 2:
        return None
    target = audit.get("target") or {}
    # The bound is near 0 where few answers are accepted, so it does not set the range.
    lowest = min(target.get("value", 1), curve[-1]["low"], *(x["estimate"] for x in curve))
    y_min = max(0, np.floor(10 * lowest - 0.2) / 10)

    def scale_value(value: float) -> str:
        return f"{100 * (1 - value) / (1 - y_min):.1f}"

    def format_points(key: str) -> str:
        visible = (point for point in curve if point[key] >= y_min)
        return " ".join(f"{100 * x['coverage']:.1f},{scale_value(x[key])}" for x in visible)

    class_name = target.get("class_name")
    return {
        "metric": "Precision" if class_name is None else f"Recall of {class_name}",
        "y_min": float(y_min),
        "estimate_points": format_points("estimate"),
        "bound_points": format_points("low"),
        "target_y": scale_value(target["value"]) if target else None,
        "threshold_x": None if audit["threshold"] is None else f"{100 * audit['coverage']:.1f}",
    }


def _create_chart(title: str, series: Series) -> dict[str, Any]:
    x_max, max_value = np.max([point for points in series.values() for point in points], axis=0)
    magnitude = 10 ** np.floor(np.log10(max(max_value, 1e-6)))
    round_limits = (magnitude * factor for factor in (1, 2, 3, 4, 5, 6, 8, 10))
    y_max = next(limit for limit in round_limits if limit >= max_value - 1e-5)
    lines = []
    for index, (name, points) in enumerate(series.items()):
        sampled = points[:: -(len(points) // _MAX_POINTS + 1)]  # backward, to keep the last point
        path = " ".join(f"{100 * x / x_max:.1f},{100 - 100 * y / y_max:.1f}" for x, y in sampled)
        color = f"hsl({(220 + 137.5 * index) % 360:.0f} 65% {48 - 10 * (index // 5 % 2)}%)"
        lines.append({"name": name, "points": path, "color": color})
    return {"title": title, "lines": lines, "y_max": float(y_max), "x_max": int(x_max)}
