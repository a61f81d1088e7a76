"""The health counters of links, under the names that their drivers give them."""

import math
from typing import NamedTuple


class HealthCounter(NamedTuple):
    kind: str  # a `LinkTrouble.kind`
    warns_from: float  # less growth than this, within the window, happens on healthy fabrics too


_GROUPS = (
    ("link_lost", 1, "link_downed carrier_down_count"),
    ("signal", 1, "link_error_recovery local_link_integrity_errors"),
    ("signal", 10, "symbol_error port_rcv_errors rx_icrc_encapsulated rx_crc_errors tx_carrier_errors"),
    ("upstream", 10, "port_rcv_remote_physical_errors"),
    ("drops", 1, "excessive_buffer_overrun_errors"),
    ("drops", 100, "port_xmit_discards rx_drops rx_roce_discards tx_roce_discards"),
    ("drops", 100, "rx_errors tx_errors rx_missed_errors"),
    ("retries", 10, "packet_seq_err out_of_sequence local_ack_timeout_err implied_nak_seq_err duplicate_request"),
    ("retries", 10, "to_retransmits seq_err_naks_rcvd rcvd_seq_err out_of_seq_request completer_retry_err RcResend"),
    # These fabrics resend by design, to get around congestion.
    ("retries", 10_000, "roce_adp_retrans retrans_pkts retrans_timeout_events RetransSegs"),
    ("slow_receiver", 1000, "out_of_buffer rnr_nak_retry_err rx_out_of_buffer rnr_naks_rcvd"),
    ("connections", 1, "req_transport_retries_exceeded max_retry_exceeded retry_exceeded_err"),
    ("connections", 1, "unresponsive_remote_events impaired_remote_conn_events"),
    # These also count the work that is flushed when any job is killed.
    ("connections", math.inf, "req_cqe_error resp_cqe_error"),
    ("congestion", math.inf, "port_xmit_wait np_ecn_marked_roce_packets np_cnp_sent rp_cnp_handled"),
    ("congestion", math.inf, "RxECNMrkd cnpSent cnpHandled rx_ecn_marked_pkts tx_cnp_pkts rx_cnp_pkts"),
    ("misconfiguration", 1, "rp_cnp_ignored port_xmit_constraint_errors port_rcv_constraint_errors"),
)
HEALTH_COUNTERS = {name: HealthCounter(kind, least) for kind, least, names in _GROUPS for name in names.split()}

# InfiniBand's own counters are narrow, and stay at their maximum until someone resets them.
COUNTER_BITS = {
    "local_link_integrity_errors": 4,
    "excessive_buffer_overrun_errors": 4,
    "link_downed": 8,
    "link_error_recovery": 8,
    "port_xmit_constraint_errors": 8,
    "port_rcv_constraint_errors": 8,
    "symbol_error": 16,
    "port_rcv_errors": 16,
    "port_rcv_remote_physical_errors": 16,
    "port_xmit_discards": 16,
    "port_xmit_wait": 32,
}


def count_faults(counts: dict[str, int] | None) -> int | None:
    """Return the sum of the counters, without those for congestion, which grow by millions on a healthy link."""
    if counts is None:
        return None
    congestion = {name for name in counts if name in HEALTH_COUNTERS and HEALTH_COUNTERS[name].kind == "congestion"}
    return sum(count for name, count in counts.items() if name not in congestion)
