"""Prometheus's text format, as dcgm-exporter and NCCL's Inspector write it."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prometheus_client.samples import Sample


def parse_samples(lines: Iterable[str]) -> Iterator["Sample"]:
    """Yield the sample of each line, skipping invalid lines."""
    from prometheus_client.parser import text_string_to_metric_families

    for line in lines:
        try:
            (family,) = text_string_to_metric_families(line)
            (sample,) = family.samples
        except (ValueError, LookupError, OverflowError):
            continue
        yield sample
