"""The messages between mltop and a job, on a socket that mltop opens before it signals the job.

    mltop: capture SECONDS    job: ready FRAMEWORK
    mltop: go                 job: recording, then writing, then done PAUSED_SECONDS NOTE with the trace's descriptor

At any point the job may say `unavailable` or `failed`, and why. mltop's `stop` ends the recording early, and hanging
up cancels. The two sides can be of different releases, so these words stay as they are.
"""

import socket
import struct

FOLDERS = ("/dev/shm", "/tmp")
LONGEST_MESSAGE = 2048
EDGE = "mltop::edge"  # an empty region in the trace, where the profiler has started and where it is about to stop
ARMED_S = 120  # the longest that a job waits for `go`


def socket_name(pid_namespace: int, pid: int) -> str:
    """Return the socket's file name. It has the namespace, since containers can share a folder and a PID."""
    return f"mltop-{pid_namespace}-{pid}"


def peer_of(connection: socket.socket) -> "tuple[int, int]":
    """Return the PID and UID of the process at the other end, as the kernel reports them."""
    pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid
