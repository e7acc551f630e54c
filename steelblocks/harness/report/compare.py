"""Finished runs, grouped by all that they differ in but the seed, and tested against each other."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from scipy import stats

from steelblocks.harness.training.run_folder import RunFolder
from steelblocks.models import create_model, list_models

COMPARED = ("map50", "map50_95")


def compare_runs(paths: Sequence[Path], checkpoint: str) -> dict[str, Any]:
    """Each group's mean and sample standard deviation, and a paired t-test for each two groups, on common seeds."""
    folders = [RunFolder(path) for path in paths]
    records = [folder.read(folder.record) for folder in folders]
    for path, record in zip(paths, records, strict=True):
        if record["split"] != records[0]["split"]:
            raise ValueError(
                f"{paths[0]} and {path} were trained on different data or splits, so they cannot be compared"
            )
    groups: dict[str, dict[int, dict[str, Any]]] = defaultdict(dict)
    for folder, record, name in zip(folders, records, _names(records), strict=True):
        if (seed := record["recipe"]["seed"]) in groups[name]:
            raise ValueError(f"{folder.path} repeats seed {seed} of {name}")
        groups[name][seed] = folder.read(folder.metrics)[checkpoint]
    models = [
        {
            "model": name,
            "seeds": sorted(runs),
            **{key: _spread([run[key] for run in runs.values()]) for key in COMPARED},
        }
        for name, runs in groups.items()
    ]
    tests = []
    for (baseline, before), (name, after) in itertools.combinations(groups.items(), 2):
        seeds = sorted(before.keys() & after.keys())
        results = {key: _paired_test([after[seed][key] - before[seed][key] for seed in seeds]) for key in COMPARED}
        tests.append({"model": name, "baseline": baseline, "seeds": seeds, **results})
    return {"checkpoint": checkpoint, "models": models, "tests": tests}


def _names(records: list[dict[str, Any]]) -> list[str]:
    """The model's name, the switches that are not its own, and the parts of the recipe in which the runs differ."""
    recipes = [x["recipe"] | {"weights": x["weights"], "teachers": x.get("teachers"), "seed": None} for x in records]
    varied = [key for key in recipes[0] if any(recipe[key] != recipes[0][key] for recipe in recipes)]
    with torch.device("meta"):
        usual = {
            name: create_model(name, len(records[0]["classes"])).config
            for name in {r["model"]["name"] for r in records} & {*list_models()}
        }
    names = []
    for record, recipe in zip(records, recipes, strict=True):
        model = record["model"]
        changes = {key: value for key, value in model.items() if value != usual.get(model["name"], model).get(key)}
        changes |= {key: recipe[key] for key in varied}
        names.append(" ".join([model["name"], *(f"{key}={value}" for key, value in changes.items())]))
    return names


def _spread(values: list[float]) -> dict[str, float | None]:
    return {"mean": statistics.fmean(values), "std": statistics.stdev(values) if len(values) > 1 else None}


def _paired_test(differences: list[float]) -> dict[str, float | None]:
    """Two-sided. It needs two differences that are not the same."""
    result = {"difference": statistics.fmean(differences) if differences else None, "t": None, "p": None}
    if differences and max(differences) - min(differences) > 1e-12:
        test = stats.ttest_1samp(differences, 0)
        result |= {"t": float(test.statistic), "p": float(test.pvalue)}
    return result
