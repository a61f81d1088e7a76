"""The ways in which tests/jobs/hangs.py hangs, and what is true of each."""

from typing import NamedTuple

from tests.jobs.truth import marked_site

JOB = "hangs.py"
WAYS = "ddp", "fsdp2", "ddp-tp", "fsdp2-tp", "pipeline"
_MESHES, _DATA_PARALLEL = ("ddp-tp", "fsdp2-tp"), WAYS[:4]


class Fault(NamedTuple):
    causes: tuple[str, ...]  # each is a right `Hang.cause`, and the first is the best. None in a healthy job.
    mark: str | None = None  # of the line to blame, if one line is
    ways: tuple[str, ...] = WAYS
    on_gloo: bool = True  # gloo raises an error for some faults, and records no sends
    numbered: bool = True  # the job hangs at the odd rank's very next collective in some group


FAULTS = {
    "sleep": Fault(("absent",), "sleep"),
    "stuck-loader": Fault(("absent",), "stuck-loader"),
    "extra-collective": Fault(("operation", "size"), "extra-collective", on_gloo=False),
    "extra-in-subgroup": Fault(("operation", "size"), "extra-collective", _DATA_PARALLEL, on_gloo=False),
    "other-collective": Fault(("operation",), "other-collective"),
    "size": Fault(("size",), "metrics", on_gloo=False),
    "dtype": Fault(("dtype",), "metrics", on_gloo=False),
    "skipped-module": Fault(("size", "operation"), "skipped-module", ("fsdp2", "fsdp2-tp"), on_gloo=False),
    # The next module is of the same size, so the ranks differ only some collectives later.
    "skipped-like-module": Fault(("operation", "size", "order"), None, ("fsdp2", "fsdp2-tp"), False, numbered=False),
    "order": Fault(("order",), "order"),
    "left-to-barrier": Fault(("left_loop",), "left-to-barrier"),
    # The stand-in lets a rank destroy its groups by itself.
    "left-to-destroy": Fault(("left_loop",), "left-to-code", on_gloo=False),
    "left-to-code": Fault(("left_loop",), "left-to-code"),
    "extra-send": Fault(("operation", "order"), "extra-send", _DATA_PARALLEL, on_gloo=False, numbered=False),
    "skipped-recv": Fault(("absent", "order", "operation"), None, _DATA_PARALLEL, on_gloo=False, numbered=False),
    "dead-link": Fault(("transport",), on_gloo=False, numbered=False),
    "stopped-gpu": Fault(("transport", "absent"), on_gloo=False, numbered=False),
    "healthy": Fault(()),
    "evaluation": Fault(()),
    "evaluation-barrier": Fault(()),
    "uneven-stages": Fault((), ways=("pipeline",)),
}


class Case(NamedTuple):
    backend: str
    way: str
    ranks: int
    kind: str
    odd_rank: int

    @property
    def name(self):
        return f"{'gloo-' * (self.backend == 'gloo')}{self.way}-{self.ranks}-{self.kind}-{self.odd_rank}"

    @property
    def fault(self):
        return FAULTS[self.kind]

    @property
    def culprits(self):
        return [self.odd_rank] if self.fault.causes and self.kind != "dead-link" else []

    @property
    def numbered(self):
        """A pipeline hangs in a send or receive, unless the fault is in a collective that all its stages call."""
        return self.fault.numbered and (
            self.way != "pipeline" or self.fault.mark in ("metrics", "other-collective", "order")
        )

    @property
    def site(self):
        return self.fault.mark and marked_site(JOB, self.fault.mark)


def all_cases():
    """The odd rank is the first or the last. Only rank 0 evaluates."""
    return [
        Case(backend, way, ranks, kind, odd_rank)
        for backend in ("nccl", "gloo")
        for way in WAYS
        for ranks in ((4,) if way in _MESHES else (2, 4))
        for kind, fault in FAULTS.items()
        for odd_rank in ((ranks - 1, 0) if fault.causes and kind != "dead-link" else (0,))
        if way in fault.ways and (backend == "nccl" or (fault.on_gloo and way != "pipeline"))
    ]
