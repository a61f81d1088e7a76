"""Pushes the simulated node through the pipeline: analysis, history, a recording, and what `mltop serve` keeps."""

import contextlib
from collections import Counter
from pathlib import Path

from benchmarks.soak.gauges import Gauge, read_gauge
from benchmarks.soak.simulated_node import SimulatedNode
from mltop.analysis.assembler import Assembler
from mltop.analysis.jobs.attachment import Attachment
from mltop.analysis.network.per_step import StepTraffic
from mltop.analysis.profile.profiles import Profiles
from mltop.analysis.profile.ruleset import load_ruleset
from mltop.diagnosis.engine import Diagnosis
from mltop.feeds.demo.programs import SOURCE_LINES
from mltop.model.history import History
from mltop.outputs.server.site import Site
from mltop.recording.writer import Writer

_GAUGES = 500
# Profiles, verdicts and outputs cost ten times what the rest does, so a week of them would take hours.
_TICKS_A_VERDICT, _TICKS_A_SCRAPE = 30, 300
_WINDOW_S = 3
_RECORDING_BYTES = 5 * 10**6


def soak_week(folder: Path, ticks: int) -> tuple[list[Gauge], Counter[str]]:
    """With how many things came and went. Ctrl-C ends it early."""
    ruleset, node = load_ruleset(), SimulatedNode()
    assembler, profiles = Assembler(ruleset, Attachment(())), Profiles(ruleset, timeline=True)
    traffic, diagnosis, history, site = StepTraffic(), Diagnosis(), History(), Site(1)
    gauges, standing = [], set[str]()
    writer = Writer(folder / "recording", _RECORDING_BYTES)
    with contextlib.closing(writer), contextlib.suppress(KeyboardInterrupt):
        for tick in range(1, ticks + 1):
            snapshot = assembler.assemble(node.advance())
            if tick % _TICKS_A_VERDICT:
                diagnosis.note(snapshot)
            else:
                profiles.add(node.stacks(_WINDOW_S))
                wanted = profiles.wanted_lines().items()
                lines = {key: dict.fromkeys(frames, "") | SOURCE_LINES for key, frames in wanted}
                snapshot = diagnosis.attach(traffic.attach(profiles.attach(snapshot, lines, node.now)))
                writer.add((snapshot,))
                site.add((snapshot,))
                before, standing = standing, {each.id for each in snapshot.findings}
                node.made["findings"] += len(standing - before)
            history.add(snapshot)
            if tick % _TICKS_A_SCRAPE == 0:
                site.body("/metrics")
            if (ticks - tick) % max(ticks // _GAUGES, 1) == 0:
                gauges.append(read_gauge(tick))
    return gauges, node.made
