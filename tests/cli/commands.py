"""What the tests of the commands share."""

from steelblocks.cli import main

# Three batches an epoch and four to a step, so an epoch can end with gradients in hand.
SMALL = "--epochs 4 --image-size 64 --batch-size 2 --step-images 8 --mosaic-off-epochs 1 --warmup-epochs 1 --device cpu"
ODD_NAME = r"_[/b] $\nope$"


def command(*words):
    return main([part for word in words for part in (word.split() if isinstance(word, str) else [str(word)])])
