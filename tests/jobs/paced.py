"""Loops of sleeps, whose pace holds on a loaded machine. A line on stdin makes them hang."""

import select
import sys
import time

from timers import Timers


def pause(seconds):
    if select.select([sys.stdin], [], [], seconds)[0]:
        time.sleep(3600)


def forward():
    pause(0.1)


def backward():
    pause(0.2)


def uncounted(timed):
    while True:
        forward()
        backward()
        timed.end_step()


def counted(timed):
    password, pin = "correct-horse", 987654321  # noqa: F841
    for step in range(10**9):  # noqa: B007
        pause(0.1), timed.end_step()


if __name__ == "__main__":
    timers = Timers(sys.argv[1])
    timers.switch("other")
    {"uncounted": uncounted, "counted": counted}[sys.argv[2]](timers)
