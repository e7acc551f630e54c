"""Report what a data set holds, and what is wrong with it. Changes nothing."""

import argparse
import json
from collections import Counter

from steelblocks.cli import _options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _options.add_data(parser)
    _options.add_unlabelled(parser)
    _options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from steelblocks.harness.data import read_dataset
    from steelblocks.harness.report.console import print_table, printable

    dataset = read_dataset(args.data, args.unlabelled)
    parts = dataset.splits | {"all": dataset.samples}
    boxes = {name: dataset.count_boxes(samples) for name, samples in parts.items()}
    clean = {name: sum(not len(sample.labels) for sample in samples) for name, samples in parts.items()}
    kinds = Counter(problem.kind for problem in dataset.problems)
    problems = [str(problem) for problem in sorted(dataset.problems, key=lambda problem: problem.kind)]
    if args.json:
        splits = {
            name: {"images": len(parts[name]), "clean": clean[name], "boxes": boxes[name]} for name in dataset.splits
        }
        report = {"format": dataset.format, "images": dataset.image_count, "labelled": len(dataset.samples)}
        report |= {"unlabelled": args.unlabelled or "skip", "white_level": dataset.white_level()}
        print(
            json.dumps(
                report | {"boxes": boxes["all"], "splits": splits, "problem_counts": kinds, "problems": problems}
            )
        )
        return
    print(f"{dataset.image_count} images, {len(dataset.samples)} with usable {dataset.format} labels\n")
    rows = [("images", *map(len, parts.values())), ("clean images", *clean.values())]
    rows.append(("boxes", *(sum(counts.values()) for counts in boxes.values())))
    rows += [(f"  {name}", *(counts[name] for counts in boxes.values())) for name in dataset.classes]
    print_table(("", *parts), rows)
    if kinds["unlabelled image"] and args.unlabelled != "clean":
        print("\nIf the images without a label have no defects, pass --unlabelled clean.")
    print("", *map(printable, problems), sep="\n")
    print("problems:", ", ".join(f"{kind} {count}" for kind, count in sorted(kinds.items())) or "none")
