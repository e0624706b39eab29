"""Print whether a run's page is served, and whether its scheduler's metrics come to show a stage."""

import sys
import time
from urllib.parse import urljoin
from urllib.request import urlopen


def fetch(path):
    with urlopen(urljoin(sys.argv[1], path), timeout=60) as answer:
        return answer.read().decode()


def shows_a_stage():
    time.sleep(0.2)
    return "pvdask_stage{" in fetch("metrics")


print("Bokeh" in fetch("pvdask"), any(shows_a_stage() for _ in range(100)))
