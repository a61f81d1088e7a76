"""Compares `mltop --native` with torch.profiler's self time on the CPU, and prints a Markdown table."""

import argparse
import json
import math
import subprocess
import sys
from collections import Counter
from pathlib import Path
from statistics import median

from tests.running import Programs, run

MODELS = ("convnet", "transformer")
TARGET_POINTS = 6


def measure(job, options):
    """The profiler runs after the capture, so that neither disturbs the other."""
    done = run("--json", "--native", "--pid", job.pid, "--duration", options.duration, timeout=options.duration + 120)
    native = json.loads(done.stdout)["processes"][0]["native"]
    if native["state"] != "ok":
        sys.exit(native["detail"])
    sampled = Counter()
    for op in native["profile"]["ops"]:
        sampled[op["name"]] += op["pct"]
    job.stdin.write(f"{options.profile}\n".encode())
    job.stdin.flush()
    return native, sampled, Counter(json.loads(job.stdout.readline()))


def report(model, runs):
    natives, sampled, true = zip(*runs, strict=True)
    samples = median(native["profile"]["samples"] for native in natives)
    true_pct = Counter({name: median(each[name] for each in true) for name in true[0]})
    for name, pct in true_pct.most_common(5):
        found = median(each[name] for each in sampled)
        margin = 1.96 * math.sqrt(pct * (100 - pct) / samples)
        met = "yes" if abs(found - pct) <= TARGET_POINTS + margin else "**no**"
        print(f"| {model} | `{name}` | {pct:.1f}% | {found:.1f}% | {found - pct:+.1f} | {margin:.1f} | {met} |")
    paused_s = median(native["paused_s"] for native in natives)
    return f"{model}: {samples:.0f} samples a run, which paused the job for {paused_s:.1f} s in all."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="figures are medians of this many")
    parser.add_argument("--duration", type=float, default=30, help="seconds for each capture")
    parser.add_argument("--profile", type=float, default=5, help="seconds under torch.profiler after each capture")
    parser.add_argument("--model", choices=MODELS, action="append")
    options = parser.parse_args()

    print(f"| Model | Op | torch.profiler | `--native` | Difference | Margin | Within {TARGET_POINTS} + margin |")
    print("|---|---|---|---|---|---|---|")
    notes = []
    for model in options.model or MODELS:
        with Programs() as programs:
            script = Path(__file__).with_name("native_models.py")
            job = programs.ready(sys.executable, script, model, stderr=subprocess.DEVNULL)
            notes.append(report(model, [measure(job, options) for _ in range(options.runs)]))
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
