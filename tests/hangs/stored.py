"""Real dumps of tests/jobs/hangs.py, from PyTorch 2.14.1 on simulated GPUs and 2.13.0 on gloo. Paths are renamed.

`healthy` and `gloo` were written on request, and the others by the watchdog after a timeout of 3 s.
"""

import json
import pickle
from pathlib import Path

from mltop.collectors.flight_dumps.files import find_dumps
from mltop.model.codec import encode
from mltop.recording.dumps import judge_dumps

DUMPS = Path(__file__).with_name("dumps")


def load(name):
    """Returns each rank's dump as plain data."""
    return [pickle.loads(path.read_bytes()) for path in sorted((DUMPS / name).iterdir())]


def judge(*paths):
    """Returns the finding or None, the verdict, and the reason for each file that is left out, by its name."""
    findings, verdict, files = json.loads(encode(judge_dumps(find_dumps(paths), lambda _: None)))
    left_out = {Path(each["path"]).name: each["left_out"] for each in files if each["left_out"]}
    return next(iter(findings), None), verdict, left_out
