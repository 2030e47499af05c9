"""Which runs of a sweep differ only in their seed."""

import collections
import itertools
import re

from trainers.cli.experiments import SEED_SETTING, Conditions, Experiment, canonical, differing

_SEED_IN_NAME = re.compile(r"(?<![a-z])seed[-_= ]?\d+|(?<=/)\d+(?=/|$)", re.IGNORECASE)
_PLACES = ("logdir", "log_dir", "name", "run_name")  # differ between runs whatever else does


def group_seeds(runs: list[Experiment], where: Conditions = ()) -> dict[str, list[Experiment]]:
    """Groups by all settings but the seed, or else by names like `wide/seed3` and `wide/3`.

    A group is named by the settings that differ. If none do, it is named by `where`.
    """
    lone_title = ", ".join(itertools.chain(*where)) or "all seeds"
    seeded = [run for run in runs if _states_seed(run) or _has_unstated_seed(run)]
    names = differing([run.hparams for run in seeded])
    settings = [name for name in names if not SEED_SETTING.search(name) and name not in _PLACES]
    by_values, groups = collections.defaultdict(list), collections.defaultdict(list)
    titles: dict[Experiment, str] = {}
    for run in seeded:
        by_values[tuple(canonical(run.hparams.get(name)) for name in settings)].append(run)
    for members in by_values.values():
        title = ", ".join(f"{name}={members[0].hparams.get(name)}" for name in settings)
        # Runs with one config and one seed differ in something that the config does not tell.
        seeds = [run.settings["seed"] for run in members if not _states_seed(run)]
        if len(set(seeds)) == len(seeds):
            titles |= dict.fromkeys(members, title or lone_title)
    for run in runs:
        groups[titles.get(run) or _SEED_IN_NAME.sub("*", run.name)].append(run)
    return dict(groups)


def _states_seed(run: Experiment) -> bool:
    return any(map(SEED_SETTING.search, run.hparams))


def _has_unstated_seed(run: Experiment) -> bool:
    """Its script has set one, and neither its config nor its name has it."""
    return bool(run.hparams) and "seed" in run.settings and not _SEED_IN_NAME.search(run.name)
