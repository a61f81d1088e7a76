"""What has gone is forgotten. `python -m benchmarks.soak` looks for more of this kind."""

import pickle

from mltop.analysis.profile.attribution import Attribution
from mltop.analysis.profile.recurrence import Recurrences
from mltop.diagnosis.history import MetricHistory
from mltop.model.readings import Frame, Span
from tests.outputs import made


def test_the_error_count_of_a_gpu_is_kept_while_it_is_lost_and_forgotten_when_it_is_replaced():
    history = MetricHistory(10)
    history.add(made.snapshot(gpus=(made.gpu(0, uuid="GPU-old", ecc_uncorrected_errors=1),)))
    history.add(made.snapshot(gpus=(made.gpu(0, uuid="GPU-old", state="lost"),)))
    assert history.first_ecc_counts == {"GPU-old": 1}
    history.add(made.snapshot(gpus=(made.gpu(0, uuid="GPU-new", ecc_uncorrected_errors=0),)))
    assert history.first_ecc_counts == {"GPU-new": 0}


def test_a_process_that_stays_in_one_phase_with_ever_new_lines_takes_no_more_memory():
    recurrences, sizes = Recurrences(), []
    for second in range(0, 60_000, 10):
        site = Frame("cell", f"{second:06}.py", 1)
        recurrences.add([(Span(second, second + 10, (site,)), Attribution("other", "cell", "frame", site))])
        if second % 10_000 == 0:
            recurrences.summarize(10)
            sizes.append(len(pickle.dumps(recurrences)))
    assert sizes[-1] < 2 * sizes[1]
