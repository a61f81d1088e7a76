"""Follows a hub that runs on one of the machines."""

import json

import psutil

from tests.running import MLTOP, source


class Hub:
    def __init__(self, programs, machine, *arguments):
        options = "--json", "--watch", "--interval", 0.3
        self.process = programs.start(*machine.prefix(), MLTOP, *options, *arguments)

    def inside(self):
        """mltop itself. `process` only enters the machine."""
        return psutil.Process(self.process.pid).children()[0]

    def until(self, check, most=300):
        """The first round, by host, that passes the check."""
        for _ in range(most):
            lines = [json.loads(self.process.stdout.readline())]
            lines += (json.loads(self.process.stdout.readline()) for _ in range(lines[0]["remote"]["host_count"] - 1))
            if check(hosts := by_host(lines)):
                return hosts
        raise AssertionError(f"no round passed; the last had {transports(hosts)}")

    def until_all_report(self):
        return self.until(lambda hosts: all(state == "ok" for state, _ in transports(hosts).values()))


def by_host(snapshots):
    return {each["host"]["name"]: each for each in snapshots}


def transports(hosts):
    found = {name: source(snapshot, "transport") for name, snapshot in hosts.items()}
    return {name: (each["state"], each["detail"]) for name, each in found.items()}
