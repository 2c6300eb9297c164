"""`make bench`: the speed figures, and then those of resuming."""

import argparse
from functools import partial

from scripts.resume import __main__ as resume
from scripts.resume import recovery
from scripts.running import Parts, run_parts
from scripts.shards import scale as shard_scale
from scripts.shards import speed as shard_speed
from scripts.speed import large_saves, pairs, rates, scale, spinning, starting, stock
from scripts.speed.jobs import JOBS, RECIPES, Jobs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for recipe in RECIPES:
        parser.add_argument(f"--{recipe}", metavar="PATH", help="data to time on, in place of the embedded sample")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS), help="which trainings to time")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for each of those trainings")
    parser.add_argument("--laps", type=int, default=Jobs.laps, help="of rates and ranks; at least two")
    resume.add_arguments(parser)


def parts(arguments: argparse.Namespace) -> Parts:
    paths = {recipe: getattr(arguments, recipe) for recipe in RECIPES}
    jobs = Jobs(arguments.jobs, paths, arguments.set, arguments.laps)
    rivals = shard_speed.beside_other_libraries
    return {
        "commands": ("Commands beside the imports that they avoid", starting.commands),
        "pairs": ("Name pairs a second", lambda work: pairs.beside_tokenising(arguments.names)),
        "rates": ("Training beside a bare loop", lambda work: rates.beside_a_bare_loop(jobs, work)),
        "tweaks": ("A bare loop's rate with each tweak", lambda work: rates.tweaks(jobs, work)),
        "spinning": ("A step's time by OpenMP's spin count", lambda work: spinning.by_spin_count(jobs, work)),
        "ranks": ("Two ranks of one thread against one", lambda work: rates.two_ranks(jobs, work)),
        "stock": ("Training beside stock Lightning", stock.beside_stock_lightning),
        "two-nodes": ("Two nodes on a slow link, beside stock DDP", stock.across_a_slow_link),
        "pause": ("The pause for a save of 300 million weights", large_saves.pause_of_a_save),
        "sharded": ("A rank's memory with sharded checkpoints", large_saves.memory_of_sharded_saves),
        "building": ("A rank's memory while a large model is built", large_saves.memory_of_building),
        "scale": ("Ten times the data", lambda work: scale.ten_times(jobs, work)),
        "lancedb": ("Ten million name rows from LanceDB", scale.ten_million_rows),
        "shards": ("Shards beside webdataset and Hugging Face streaming", partial(rivals, shard_speed.TEXTS)),
        "shards-large": ("The same with large records", partial(rivals, shard_speed.LARGE_RECORDS)),
        "shards-late": ("The first batch of a stream at a late step", shard_speed.late_first_batch),
        "shards-scale": ("Ten times the shards", shard_scale.ten_times_the_shards),
        **resume.parts(arguments),
        "watching": ("What recovery=auto costs a step", lambda work: recovery.cost_of_watching(jobs, work)),
        "healthy": ("Each recipe's default under recovery=auto", lambda work: recovery.healthy_defaults(jobs, work)),
        "poisoned": ("A default with poisoned steps", lambda work: recovery.poisoned_default(arguments.set, work)),
    }


if __name__ == "__main__":
    run_parts("make bench ARGS=...", add_arguments, parts, on_request=["tweaks", "spinning", "healthy"])
