"""A simulated NCCL rank: it maps a stand-in library and can serve a stand-in RAS port on loopback.

Each line on stdin is run as Python. Commands that the port receives go to `heard`, and STATUS is answered from `reply`.
"""

import argparse
import contextlib
import ctypes
import socket
import sys
import threading
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("libraries", nargs="*")
parser.add_argument("--port", type=int)
parser.add_argument("--address", default="127.0.0.1")
parser.add_argument("--folder", type=Path)
parser.add_argument("--fault", choices=["silent", "endless", "deaf", "text-only"])
options = parser.parse_args()


def answer(connection):
    for line in connection.makefile("rb"):
        with (options.folder / "heard").open("ab") as heard:
            heard.write(line)
        if line.startswith(b"CLIENT PROTOCOL"):
            connection.sendall(b"SERVER PROTOCOL 2\n")
        elif line != b"STATUS\n":
            connection.sendall(b"ERROR: Unknown command\n" if options.fault == "text-only" else b"OK\n")
        elif options.fault != "silent":
            while options.fault == "endless":
                connection.sendall(b" " * 2**20)
            connection.sendall((options.folder / "reply").read_bytes())
            return


def serve(server):
    while options.fault != "deaf":
        with server.accept()[0] as connection, contextlib.suppress(OSError):
            answer(connection)


loaded = [ctypes.CDLL(path) for path in options.libraries]
if options.port:
    family = socket.AF_INET6 if ":" in options.address else socket.AF_INET
    server = socket.create_server((options.address, options.port), family=family, reuse_port=True)
    threading.Thread(target=serve, args=(server,), daemon=True).start()
print("simulated", flush=True)
for statement in sys.stdin:
    exec(statement)
    print(file=sys.__stdout__, flush=True)
