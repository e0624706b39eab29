"""Draw the pictures of docs/one-patient.md, from that page's own code."""

import re
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd

from pvdask.report.plot import ACCENT, FAINT, MODEL

_DOCS = Path(__file__).parents[1] / "docs"


def save(axes: Any, name: str, label: str) -> None:
    axes.set(xlabel=label, ylabel="")
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.savefig(
        _DOCS / f"images/patient-{name}.svg", bbox_inches="tight", metadata={"Date": None, "Creator": None}
    )
    plt.close()


if __name__ == "__main__":
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "pvdask", "figure.figsize": (6.4, 2.0)})
    page: dict[str, Any] = {}
    exec("".join(re.findall(r"```python\n(.*?)```", (_DOCS / "one-patient.md").read_text(), re.DOTALL)), page)
    model, patient, tested = page["model"], page["patient"], page["tested"]

    rows = pd.concat([tested, patient, patient.assign(bmi=None)])
    (lower, upper), names = model.predict_interval(rows).T, ["and glucose", "and BMI", "age and ward"]
    axes = plt.gca()
    axes.hlines(names, lower, upper, FAINT, linewidth=10)
    axes.plot(model.predict(rows), names, "o", color=MODEL)
    axes.margins(y=0.3)
    save(axes, "interval", "HbA1c: the prediction and its 90% interval")

    shares = page["shares"].iloc[0][tested.notna().iloc[0]].sort_values()
    shares.index = [f"{name} = {tested[name][0]}" for name in shares.index]
    save(shares.plot.barh(color=MODEL), "shares", f"added to the base value of {model.base_value_:.2f}")

    both = pd.DataFrame(
        {
            "the clinic": page["clinic"].glucose,
            "draws for the patient": page["draws"].glucose.reset_index(drop=True),
        }
    )
    axes = both.plot.hist(bins=30, density=True, color=[FAINT, MODEL], alpha=0.75, yticks=[])
    save(axes, "draws", "glucose")

    gains = {
        name: model.expected_gain(own, page["costs"]).iloc[0]
        for name, own in (("before", patient), ("after", tested))
    }
    axes = pd.DataFrame(gains).dropna(how="all").sort_values("before").plot.barh(color=[MODEL, ACCENT])
    save(axes, "gains", "squared error saved for each unit of cost")
