"""The flags that every run takes."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import fields
from functools import wraps
from typing import Any

import click

from pvdask.cli.cluster_options import cluster_options
from pvdask.cli.config_file import config_option
from pvdask.cli.importing import quick_imports
from pvdask.cli.json_log import json_lines, log_format_option
from pvdask.cli.reading import catalog_options, reading_options
from pvdask.formatting import MEASURES, as_seconds
from pvdask.parallel import deadline
from pvdask.parallel.cluster.processes import fork_server
from pvdask.parallel.cluster.settings import LOCAL
from pvdask.workflow.settings import MODELS, JudgingSettings, ModelSettings, RunSettings

_POSITIVE = click.FloatRange(min=0, min_open=True)


def _kernel(context: click.Context, parameter: click.Parameter, text: str) -> str | dict[str, Any]:
    if text in ("auto", "learned", "paper"):
        return text
    parts = {}
    for part in text.split(","):
        name, equals, value = (piece.strip() for piece in part.partition("="))
        if not equals:
            raise click.BadParameter("give auto, learned, paper, or parts such as base=rbf,mask_weight=2.")
        try:
            parts[name] = json.loads(value.lower())
        except ValueError:
            parts[name] = value
    return parts


def _seconds(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    return None if text is None else as_seconds(text, "--time-limit")


def _probability(context: click.Context, parameter: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 < value < 1:
        raise click.BadParameter("give a probability between 0 and 1.")
    return value


threshold_option = click.option(
    "--threshold",
    type=float,
    callback=_probability,
    metavar="P",
    help="Of two classes, predict the positive one when its probability is at least P.",
)

without_option = click.option(
    "--without",
    multiple=True,
    metavar="COLUMN",
    help="A column that is not collected here, so that its gaps say nothing. Repeatable.",
)

events_option = click.option(
    "--events",
    metavar="FILE",
    help="Measurements of the rows' subjects in long form: who, what, value and when.",
)

rank_by_option = click.option(
    "--rank-by",
    type=click.Choice(["score", "rating"]),
    default="score",
    help="Order lists by what users would choose and like (the default), or by predicted rating.",
)

items_option = click.option(
    "--items",
    metavar="FILE",
    help="Items' titles and attributes, the id first. New items can then be listed.",
)
users_option = click.option(
    "--users", metavar="FILE", help="Users' attributes, the id first. Users with no events get lists too."
)
only_option = click.option("--only", metavar="FILE", help="List only these items, such as those in stock.")
exclude_option = click.option(
    "--exclude", metavar="FILE", help="Never list these items: one a line for all users, or user,item lines."
)

_OPTIONS = [
    rank_by_option,
    click.option(
        "--repeats",
        type=click.Choice(["auto", "yes", "no"]),
        default="auto",
        help="Whether a list may hold what its user has had. Default: yes if users come back to items.",
    ),
    items_option,
    users_option,
    only_option,
    exclude_option,
    click.option(
        "--out",
        metavar="DIR",
        help="Where to write the results. Default: runs/NAME or runs/NAME-TARGET, or only the --registry.",
    ),
    click.option("--overwrite", is_flag=True, help="Replace files in --out or --store that no run wrote."),
    click.option("--quiet", is_flag=True, help="Print only warnings and errors."),
    log_format_option,
    config_option,
    click.option(
        "--seed",
        type=click.IntRange(0, 2**31),
        default=0,
        metavar="N",
        help="Seeds splits and samples. Default: 0.",
    ),
    click.option(
        "--registry",
        metavar="URL",
        help="Keep versions of the model here, and promote those that pass the gate.",
    ),
    click.option("--accept-data", is_flag=True, help="With --registry: take data that fails its checks."),
    click.option(
        "--keep",
        type=click.IntRange(min=1),
        metavar="N",
        help="With --registry: prune to the current version and the newest N others.",
    ),
    click.option("--strict", is_flag=True, help="With --registry: exit with 3 if data or model is rejected."),
    click.option(
        "--publish", metavar="URL", help="With --registry: put the outputs here if they are promoted."
    ),
    click.option(
        "--metrics-file", metavar="FILE", help="Write how the run ended in Prometheus's text format."
    ),
    click.option("--metrics-gateway", metavar="URL", help="Send the same to a Prometheus push gateway."),
    click.option(
        "--store", metavar="URL", help="Where to keep the data. Default: in the registry, else under --out."
    ),
    click.option(
        "--ingest",
        type=click.Choice(["replace", "append"]),
        help="Whether the source is the whole data or a batch. Default: the whole, unless most is lost.",
    ),
    click.option(
        "--layout", type=click.Choice(["dense", "sparse"]), help="Of the store. Default: by density."
    ),
    click.option(
        "--metric",
        type=click.Choice(["auto", *(name for name in MEASURES if name != "coverage")]),
        default="auto",
        help="What chooses, blends and gates models. Default: rmse, log_loss for classes, ndcg for lists.",
    ),
    click.option(
        "--text",
        multiple=True,
        metavar="COLUMN",
        help="Learn it by its words. Repeatable. Default: by content.",
    ),
    click.option("--weight", metavar="COLUMN", help="The rows' weights: 2 counts as a repeated row."),
    click.option("--class-weight", type=click.Choice(["balanced"]), help="Make every class weigh the same."),
    click.option("--group", metavar="COLUMN", help="Keep rows that agree in it together in every split."),
    click.option(
        "--time", metavar="COLUMN", help="Dates or numbers. Judge models on later rows or events only."
    ),
    click.option(
        "--history",
        metavar="COLUMN",
        help="Dates or numbers. With --group, each row also knows its group's earlier rows.",
    ),
    events_option,
    click.option(
        "--as-of",
        metavar="COLUMN",
        help="Only events up to this column, number or date count. Default: --history, else all do.",
    ),
    click.option(
        "--event-columns",
        metavar="ID,NAME,VALUE,TIME",
        help="The columns of --events. Default: from their kinds and names.",
    ),
    click.option(
        "--time-limit",
        callback=_seconds,
        metavar="TIME",
        help="End within this time, such as 90s or 10m, with the best model so far.",
    ),
    threshold_option,
    click.option(
        "--positive",
        metavar="CLASS",
        help="Of two classes, the one that is sought. Default: 1, true or yes, or else the rarer.",
    ),
    click.option(
        "--show-rows", is_flag=True, help="Let the report and the metrics show some rows, and rare labels."
    ),
    click.option(
        "--keep-codes",
        is_flag=True,
        help="Take a repeated value that stands far apart, such as 9999, as it is.",
    ),
    click.option(
        "--model",
        "models",
        type=click.Choice(MODELS),
        multiple=True,
        help="A model to compare. Repeatable. Default: all that apply, and their blend.",
    ),
    click.option("--C", "--c", "C", type=_POSITIVE, metavar="X", help="Pin C of karma-svr and karma-svc."),
    click.option("--epsilon", type=click.FloatRange(min=0), metavar="X", help="Pin epsilon of karma-svr."),
    click.option(
        "--alpha",
        type=_POSITIVE,
        metavar="X",
        help="Pin alpha of karma-ridge, or of sgd if it is the only model.",
    ),
    click.option("--degree", type=click.IntRange(min=1), metavar="Q", help="Pin the kernel's degree."),
    click.option(
        "--kernel",
        default="auto",
        callback=_kernel,
        metavar="auto|learned|paper|PART=VALUE,...",
        help="Default: learnt for a table, else searched. Or the paper's kernel, or some parts pinned.",
    ),
    click.option(
        "--solver",
        type=click.Choice(["auto", "exact", "nystrom", "online"]),
        default="auto",
        help="For the kernel models. Default: from the data's shape and --effort.",
    ),
    click.option("--centres", type=click.IntRange(min=1), metavar="M", help="Of the nystrom solver."),
    click.option(
        "--effort",
        type=_POSITIVE,
        default=1.0,
        metavar="X",
        help="Time that search and solver may take, relative to the default of 1.",
    ),
    click.option(
        "--gradient",
        type=click.Choice(["observed", "debiased"]),
        default="observed",
        help="Of sgd. Default: observed.",
    ),
    click.option(
        "--budget", type=int, metavar="K", help="Learn from at most K entries of each training row."
    ),
]
_RUN_FIELDS = (
    "out",
    "events",
    "rank_by",
    "repeats",
    "items",
    "users",
    "only",
    "exclude",
    "overwrite",
    "registry",
    "accept_data",
    "strict",
    "keep",
    "publish",
    "metrics_file",
    "metrics_gateway",
    "store",
    "ingest",
    "layout",
    "reading",
    "catalog",
    "data_dir",
    "cluster",
)


def run_options(command: Callable[..., RunSettings]) -> Callable[..., None]:
    """Make a run of a function that takes `settings`, as the flags give them, and returns them completed."""

    @wraps(command)
    def with_settings(quiet: bool, log_format: str, **options: Any) -> None:
        started = deadline.now()
        from pvdask.cli.terminal import print_scores
        from pvdask.parallel.progress_display import show_progress

        model = ModelSettings(
            **{f.name: options.pop(f.name) for f in fields(ModelSettings) if f.name in options}
        )
        judging = JudgingSettings(**{f.name: options.pop(f.name) for f in fields(JudgingSettings)})
        settings = RunSettings(
            "", "", model=model, judging=judging, **{name: options.pop(name) for name in _RUN_FIELDS}
        )
        with json_lines(quiet) if log_format == "json" else show_progress(quiet), ExitStack() as stack:
            settings = command(settings=settings, **options)
            if settings.cluster.where == LOCAL and settings.insists_on_cluster:
                stack.enter_context(fork_server("pvdask.cli.worker_imports"))
            with quick_imports():
                from pvdask.workflow.destinations import with_default_folder
                from pvdask.workflow.run import run

            settings = with_default_folder(settings)
            metrics = run(settings, started)
        if metrics and not quiet and log_format == "text":
            print_scores(metrics)
            click.echo(f"\nResults, with report.html, are in {settings.folder or settings.registry}")

    decorated = reading_options(catalog_options(cluster_options(with_settings)))
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated


def item_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """For runs on ratings. Adds the keywords `probe` and `top`."""
    top = click.option(
        "--top",
        type=click.IntRange(min=1),
        metavar="N",
        help="With --target all, write each user's N best items.",
    )
    probe = click.option(
        "--probe",
        metavar="FILE",
        help="Pairs to hide and then predict: probe.txt, qualifying.txt or user,item[,rating].",
    )
    return probe(top(command))
