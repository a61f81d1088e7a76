"""A link that was in use is down, or goes down and up."""

from mltop.diagnosis.kind import Kind, Need, Symptom
from mltop.diagnosis.signals.link_troubles import DOWN_TROUBLES, report_links

KIND: Kind = Kind(
    name="link_down",
    order=20,
    when="A link that was in use is down, or flaps.",
    cure="Check the cable and the switch.",
    needs=(Need.RDMA, Need.EVERY_HOST),
    check_host=lambda host: report_links(host, KIND, lambda trouble: trouble in DOWN_TROUBLES),
    explains=(Symptom.WAITING, "stalled", "tcp_fallback"),
    explains_if=lambda symptom: len(symptom.places) <= 1,  # it does not explain one rank that is stuck in plain Python
    debounced=False,
    evidence_on="link",
)
