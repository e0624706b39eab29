"""A command that keeps its cluster busy, saying each time that the number of workers changes."""

import time

import click

from pvdask.cli.cluster_options import cluster_options
from pvdask.cli.exits import run_command
from pvdask.parallel import tasks
from pvdask.parallel.cluster.connect import connect


@click.command()
@cluster_options
def stay_busy(cluster):
    with connect(cluster):
        backlog, seen = [tasks.submit("sleep", time.sleep, 1) for _ in range(300)], 0
        while not all(handle.done() for handle in backlog):
            if (count := len(tasks.workers())) != seen:
                print(seen := count, flush=True)
            time.sleep(0.2)


if __name__ == "__main__":
    run_command(stay_busy)
