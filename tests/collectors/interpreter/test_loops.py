import contextlib
import importlib.util
import json
from pathlib import Path

import pytest
import tqdm

from mltop.collectors.interpreter.bytecode import opcodes
from mltop.collectors.interpreter.loops import LoopSearch
from mltop.collectors.interpreter.memory import Unreadable
from tests import needs
from tests.collectors.interpreter.reading import VERSIONS, opened, python
from tests.running import JOBS
from tools import python_opcodes

pytestmark = pytest.mark.live
READS_PER_LOOK = 20_000


def styles(path):
    """Yield each style's name, what is expected of it, and its source."""
    for text in path.read_text().split("\n## ")[1:]:
        heading, _, source = text.partition("\n")
        name, *expected = heading.split()
        yield name, dict(each.partition("=")[::2] for each in expected), source


def is_own(file):
    return file.startswith("/own/")


def look(search, interpreter):
    interpreter.memory.allow(READS_PER_LOOK)
    return search.look([thread.frames for thread in interpreter.frames.threads()])


def step_of(found):
    with contextlib.suppress(Unreadable):
        return found and found.read_step and found.read_step()


def follow(child, interpreter, expected):
    """Return what is wrong and what is missing, over each wait of one style. The job's own counts are the truth."""
    search, found, totals, wrong, missing = LoopSearch(interpreter, is_own), None, set(), [], []
    unit, first, waits = expected.get("unit", "optimizer"), int(expected.get("from", 0)), 0
    shown_in = ("work", "evaluation") if "attach" in expected else ("work",)
    while True:
        counts = json.loads(child.stdout.readline())
        step = first + counts["optimizer" if unit == "optimizer" else "passes"]
        if counts["place"] == "end":
            break
        step = None if expected.get("step") == "no" else step % int(expected.get("pass", 10**9))
        reads = {"between looks": step_of(found)}
        reads["look"] = step_of(found := look(search, interpreter))
        if (waits := waits + 1) % 5 == 0 or counts["place"] == "evaluation":
            reads["first look"] = step_of(look(LoopSearch(interpreter, is_own), interpreter))
        for when, read in reads.items():
            if read not in (None, step):
                wrong.append(f"{when} in {counts['place']}: step {read}, not {step}")
            elif read != step and when != "between looks" and (counts["place"] in shown_in or when == "look"):
                missing.append(f"{when} in {counts['place']}: step {step}")
        aside = counts["place"] == "evaluation" and "in_step" not in expected
        if reads["look"] is not None and found.was_aside() != aside:
            wrong.append(f"aside in {counts['place']}: {not aside}")
        values = found.values.values if found else {}
        totals |= {values.get("total_steps")} - {None}
        if counts["place"] == "work" and step is not None and found:
            shown = {**values, "unit": found.values.unit, "source": found.values.source}
            if "total_steps" not in values and "total" not in expected:
                missing.append("total")
            if "gradient_accumulation" in values and counts["backward"] != counts["optimizer"]:
                wrong.append("one pass to an update")
            if "single" in expected and values.get("gradient_accumulation") != 1:
                missing.append("one pass to an update")
            loss = counts["passes"] / 8 if "loss" in expected and counts["passes"] else None
            if expected.get("loss") == "nan":
                loss = shown.get("gradient_norm", "a norm")
            if str(shown.get("loss")) != str(loss):
                (wrong if "loss" in shown else missing).append(f"loss {shown.get('loss')}, not {loss}")
        resume(child)
    resume(child)
    wrong += [f"total {total}, not {step}" for total in totals if total != step]
    if "step" not in expected and not missing:
        wanted = {"unit": unit, "source": expected.get("source", "loop"), "epoch": expected.get("epoch", "None")}
        wrong += [
            f"{name} {shown.get(name)}, not {value}" for name, value in wanted.items() if str(shown.get(name)) != value
        ]
    return wrong, missing


def resume(child):
    child.stdin.write(b"\n")
    child.stdin.flush()


def follow_all(programs, executable, chosen, env=None):
    child = programs.start(executable, JOBS / "loop_styles.py", env=env)
    child.stdin.write(json.dumps([("", ""), *((name, source) for name, _, source in chosen)]).encode() + b"\n")
    child.stdin.flush()
    child.stdout.readline()  # the empty program has ended, so the interpreter is up
    resume(child)
    with opened(child.pid) as interpreter:
        results = {name: follow(child, interpreter, expected) for name, expected, _ in chosen}
    return {name: result for name, result in results.items() if any(result)}


@pytest.mark.parametrize("version", VERSIONS)
def test_step_and_total_are_exact_in_each_style_of_loop(programs, tmp_path, version):
    (tmp_path / "tqdm").symlink_to(Path(tqdm.__file__).parent)
    chosen = list(styles(Path(__file__).with_name("loop_styles.txt")))
    chosen = [each for each in chosen if version != "3.9" or "tqdm" not in each[2]]  # tqdm has dropped 3.9
    assert follow_all(programs, python(version), chosen, {"PYTHONPATH": str(tmp_path)}) == {}


def test_step_and_total_are_exact_over_pytorchs_loaders(programs):
    chosen = list(styles(Path(__file__).with_name("loader_styles.txt")))
    if not importlib.util.find_spec("accelerate"):  # it is among the optional frameworks
        chosen = [each for each in chosen if "accelerate" not in each[2]]
    assert follow_all(programs, python("own"), chosen) == {}


@pytest.mark.parametrize("version", VERSIONS)
def test_the_instructions_are_those_of_the_interpreter(version):
    assert python_opcodes.measure(needs.python(version)) == (version, opcodes()[version])
