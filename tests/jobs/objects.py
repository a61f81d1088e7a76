"""Holds one object of each kind that the reader knows, prints its own stack as JSON, and waits. For Python 3.9 on."""

import collections
import dataclasses
import enum
import json
import os
import sys
import threading


class Precision(str, enum.Enum):
    HALF = "bf16"


class Plain:
    shared = 11

    def __init__(self, step):
        self.step, self.größe = step, 3

    @property
    def computed(self):
        return 1


class Slotted:
    __slots__ = ("step", "unset")


class Logs(dict):
    pass


@dataclasses.dataclass
class State(Plain):
    step: int = 5


def counting():
    position = 41
    yield position


def inner(argument, enclosed):
    def closure():
        return enclosed

    numbers = [0, -1, 255, 70000, 2**40, -(2**61), 2**200, True, False, 1.5, float("inf"), None, "7"]
    plain, exposed, grown, slotted, state = Plain(1001), Plain(1002), Plain(1003), Slotted(), State(1005)
    vars(exposed)["added"] = 12
    for index in range(300):
        setattr(grown, f"attribute_{index}", index)
    slotted.step = 1004
    logs = Logs(json.loads('{"gone": 0, "loss": 2.5, "損失": 3.5}'))
    logs[7] = 8
    del logs["gone"]
    ordered, queue, pair = collections.OrderedDict(step=1006), collections.deque("abc"), (1, 2)
    precision, secret, generator = Precision.HALF, "hunter2", counting()
    next(generator)
    for _ in reversed([1]):
        sorted([0], key=wait)  # through C and back
    return numbers, plain, state, ordered, queue, pair, precision, secret


def wait(_):
    frames, frame = [], sys._getframe()
    while frame:
        name = getattr(frame.f_code, "co_qualname", frame.f_code.co_name)
        frames.insert(0, [name, frame.f_code.co_filename, frame.f_lineno])
        frame = frame.f_back
    frames[-1][2] = sys._getframe().f_lineno + 1
    os.write(1, f"ready {json.dumps(frames)}\n".encode()) and os.read(0, 1)


class Trainer:
    def fit(self):
        yield inner(
            77,
            78,
        )


at_module_level = 1007
threading.Thread(target=threading.Event().wait, name="prefetch", daemon=True).start()
exec(compile("\n" * 700 + "list(Trainer().fit())", "/дом/run.py", "exec"))
print("returned", flush=True)
os.read(0, 1)
