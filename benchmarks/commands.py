"""`steelblocks predict` and Ultralytics' `yolo predict`, as whole processes, on the same weights and image files."""

import json
import os
import subprocess
import sys

import cv2
import torch

from benchmarks.detectors import CLASS_NAMES, DEVICE, detector, expected_output
from benchmarks.yolo_peers import as_ultralytics
from steelblocks.harness.checkpoint import Checkpoint, write_checkpoint

PICTURES = 4  # the files repeat these, so that the reference has little to do
CANDIDATES = 50  # in the picture that has the fewest


class Prediction:
    """A folder of square PNG files at the model's own size, so that both commands give it the same pixels.

    A command's method gives a function that runs it. That returns each file's detections as rows of x1, y1, x2 and y2,
    in shares of the side, and the score.
    """

    def __init__(self, folder, count, side):
        self.folder, self.side, self.model = folder, side, detector("yolo11n")
        generator = torch.Generator().manual_seed(0)
        pixels = torch.randint(256, (min(count, PICTURES), side, side, 3), dtype=torch.uint8, generator=generator)
        self.paths = [folder / "images" / f"{index:04}.png" for index in range(count)]
        self.paths[0].parent.mkdir()
        files = [cv2.imencode(".png", picture.flip(2).numpy())[1] for picture in pixels]
        for index, path in enumerate(self.paths):
            path.write_bytes(files[index % PICTURES])
        output = expected_output(self.model, pixels.to(DEVICE).permute(0, 3, 1, 2) / 255).cpu().mT
        self.points = _rows(output[..., :4] / side, output[..., 4:].amax(2, keepdim=True))
        self.threshold = self.points[..., 4].topk(CANDIDATES).values.min().item()

    def _run(self, *arguments):
        environment = os.environ | {"YOLO_CONFIG_DIR": str(self.folder)}
        return subprocess.run([sys.executable, *arguments], env=environment, check=True, stdout=subprocess.PIPE).stdout

    def steelblocks(self):
        weights = self.folder / "model.safetensors"
        write_checkpoint(weights, Checkpoint(self.model, CLASS_NAMES, self.side))
        options = "--weights", weights, "--conf", str(self.threshold), "--json"

        def predict():
            lines = self._run("-m", "steelblocks", "predict", self.folder / "images", *options).splitlines()
            found = [json.loads(line)["detections"] for line in lines]
            return [torch.tensor([[*(edge / self.side for edge in d["box"]), d["score"]] for d in ds]) for ds in found]

        return predict

    def ultralytics(self):
        weights = self.folder / "model.pt"
        torch.save({"model": as_ultralytics(self.model)}, weights)
        settings = {"model": weights, "source": self.folder / "images", "imgsz": self.side, "conf": self.threshold}
        settings |= {"save": False, "save_txt": True, "save_conf": True, "project": self.folder, "exist_ok": True}
        labels = [self.folder / "predict" / "labels" / f"{path.stem}.txt" for path in self.paths]

        def predict():
            yolo = "from ultralytics.cfg import entrypoint; entrypoint()"
            self._run("-c", yolo, "predict", *(f"{name}={value}" for name, value in settings.items()))
            tables = [torch.tensor([*map(float, path.read_text().split())]).view(-1, 6) for path in labels]
            for path in labels:  # another run would add to them
                path.unlink()
            return [_rows(table[:, 1:5], table[:, 5:]) for table in tables]

        return predict

    def error(self, found):
        """How far a detection is, at most, from one of the reference's points, or a file's best score from its best."""
        assert len(found) == len(self.paths)
        errors = []
        for index, rows in enumerate(found):
            points = self.points[index % PICTURES]
            scale = torch.tensor([1, 1, 1, 1, best := points[:, 4].max()])
            errors += (
                torch.cdist(rows / scale, points / scale, torch.inf).amin(1).max(),
                abs(rows[:, 4].max() / best - 1),
            )
        return float(max(errors))


def _rows(boxes, scores):
    """From centres and sizes."""
    centres, sizes = boxes.split(2, -1)
    return torch.cat([(centres - sizes / 2).clamp(0, 1), (centres + sizes / 2).clamp(0, 1), scores], -1)
