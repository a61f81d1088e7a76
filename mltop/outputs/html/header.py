"""The top of a page: which run it is, and its main figures."""

from collections import Counter

from mltop.model.run import JobRun, Run
from mltop.model.snapshot import Snapshot
from mltop.model.units import duration, estimate, percent, plural, size
from mltop.outputs.heading import describe_gpus
from mltop.outputs.html.job import energy, gpu_hours, step_name
from mltop.outputs.html.markup import Content, Html, clip, tag
from mltop.outputs.html.parts import figure, known
from mltop.outputs.lines import text_of
from mltop.outputs.run import job_name, period


def header(run: Run, last: Snapshot) -> Html:
    badge = tag("span", "SIMULATED", class_="badge", title="Made up by --demo, not measured") if run.simulated else None
    cpus, memory = known(last.host.cpu_count), known(last.host.memory_total_bytes)
    facts = (
        f"{period(run.start, run.end)} {run.end.astimezone():%Z}",
        *map(text_of, describe_gpus(last)),
        plural(int(cpus), "CPU") if cpus else "",
        f"{size(memory)} RAM" if memory else "",
    )
    title = tag("h1", tag("span", "mltop", class_="brand"), tag("span", clip(run.host, 100)), badge)
    return tag("header", title, tag("p", (tag("span", clip(each, 200)) for each in facts if each), class_="facts"))


def tiles(run: Run, job: JobRun | None) -> Html:
    worst = Counter(each.severity for each in run.findings).most_common()
    figures: list[tuple[str, Content, str]] = [
        ("Duration", figure(run.wall_s, duration), plural(run.snapshot_count, "snapshot")),
        ("Findings", str(len(run.findings)), ", ".join(f"{count} {name}" for name, count in worst[:3])),
    ]
    if job and job.members:
        figures.append(("Productive", figure(job.budget["productive"], percent), job_name(job)))
        figures.append((f"{step_name(job)} time", figure(job.step_s, estimate), job_name(job)))
    if run.gpu_hours:
        figures.append(("GPU-hours", figure(run.gpu_hours, gpu_hours), "all GPUs"))
        figures.append(("Energy", figure(run.energy_wh, energy), "all GPUs"))
    shown = (tag("div", tag("span", name), tag("b", value), tag("span", clip(of, 40))) for name, value, of in figures)
    return tag("div", shown, class_="tiles", data_key="tiles")
