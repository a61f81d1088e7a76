"""Reads which of the `[[switches]]` are on in a job, and samples whether they are at work."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence

from mltop.collectors.interpreter.bytecode import decode, last_name
from mltop.collectors.interpreter.code import Code
from mltop.collectors.interpreter.expressions import Evaluator
from mltop.collectors.interpreter.frames import LiveFrame, LiveThread
from mltop.collectors.interpreter.interpreter import Interpreter
from mltop.collectors.interpreter.memory import Unreadable
from mltop.model.secrets.source import mask_source
from mltop.model.secrets.text import mask_text
from mltop.model.state_rule import Paths
from mltop.model.switch import SwitchRule, SwitchSample

_MOST_FRAMES, _LONGEST_REASON = 6, 160
_MONITORING_TOOLS = 6 + 2  # on aarch64 their names lie two words further on
_THREADS_PER_CORE = 2
_METHOD_FUNCTION = 16  # where a bound method points to its function
_ENVIRONMENT_S = 10


class SwitchSearch:
    def __init__(self, pid: int, python: Interpreter, rules: Sequence[SwitchRule]) -> None:
        self._pid, self._python, self._rules = pid, python, rules
        self._claims: dict[str, str] = {}  # the switch for each of the interpreter's parts, as of the latest look
        self._by_environment, self._environment_at = set[str](), 0.0
        self._collector_rests = False
        self._collect_lines = functools.lru_cache(maxsize=1024)(self._find_collect_lines)
        self._switches_in = functools.lru_cache(maxsize=8192)(
            lambda file: {rule.switch.id for rule in rules if rule.inside.match(file)}
        )

    def sample(self, threads: Sequence[LiveThread], now: float, *, look: bool) -> SwitchSample:
        """Return what is at work. With `look`, also read what is on. The first thread must have frames."""
        python, layout, main = self._python, self._python.layout, threads[0].frames
        interpreter = python.frames.interpreter
        collects, tracing = self._flag(interpreter + layout.gc_collecting), self._flag(main[0].thread + layout.tracing)
        runs_python = self._flag((interpreter if python.minor >= 12 else python.runtime) + layout.gil_locked)
        on = self._look(threads, now) if look else {}
        self._collector_rests |= not collects  # else this build has something else in the flag's place
        collects &= self._collector_rests
        # A call of `gc.collect` is a line of the program, and no setting.
        automatic = collects and not any(
            each.frames[-1].line in self._collect_lines(each.frames[-1].code) for each in threads
        )
        at_work = {
            switch
            for part, switch in self._claims.items()
            if (automatic if part == "gc" else tracing and part.startswith("hook:"))
        }
        at_work.update(rule.switch.id for rule in self._rules if self._holds(rule, rule.during, main))
        return SwitchSample(now, frozenset(at_work), runs_python, on, self._recompile_reason(main))

    def _flag(self, address: int) -> bool:
        return self._python.memory.read(address, 4) == b"\1\0\0\0"

    def _look(self, threads: Sequence[LiveThread], now: float) -> dict[str, bool]:
        by_part = [(rule.switch.id, rule.interpreter) for rule in self._rules if rule.interpreter]
        claims = {}
        for names in self._parts(threads[0].frames[0].thread):
            matching = (switch for switch, pattern in by_part if any(map(pattern.match, names)))
            if switch := next(matching, None):
                claims[names[0]] = switch
        self._claims = claims
        if now >= self._environment_at:
            self._read_environment(threads, now)
        frames = [frame for thread in threads[::-1] for frame in thread.frames]
        on = {rule.switch.id: self._holds(rule, rule.when, frames) for rule in self._rules}
        on |= {switch: bool(on[switch]) for switch, _ in by_part}
        on |= dict.fromkeys([*claims.values(), *self._by_environment], True)
        return {switch: holds for switch, holds in on.items() if holds is not None}

    def _parts(self, thread: int) -> Iterator[list[str]]:
        """Yield the names of each part of the interpreter that is on: the collector, tracemalloc and the hooks."""
        python, layout, objects = self._python, self._python.layout, self._python.objects
        yield ["gc"]
        if python.tracemalloc and self._flag(python.tracemalloc + layout.tracemalloc_tracing):
            yield ["tracemalloc"]
        for hook in filter(None, python.memory.words(thread + layout.profile_object, 2)):  # the tracer's follows
            if "method" in objects.classes(hook):
                hook = python.memory.word(hook + _METHOD_FUNCTION)
            names = sorted(objects.classes(hook) - {"object"})
            if "function" in names:
                module = objects.member(python.memory.word(hook + layout.function_globals), "__name__")
                names = [objects.name(module)] if module else names
            yield [f"hook:{name}" for name in names]
        if layout.monitoring_tools:
            tools = python.memory.words(python.frames.interpreter + layout.monitoring_tools, _MONITORING_TOOLS)
            for name in filter(None, tools):
                with contextlib.suppress(Unreadable):
                    yield [f"hook:{objects.name(name)}"]

    def _read_environment(self, threads: Sequence[LiveThread], now: float) -> None:
        """Read `os.environ`, since scripts set such variables themselves. Failing that, take those of its start."""
        objects, entries = self._python.objects, None
        for names in {frame.globals for thread in threads for frame in thread.frames}:
            data: int | None = names
            for name in ("os", "environ", "_data"):
                data = data and objects.member(data, name)
            if data:
                entries = [b"=".join(map(objects.bytes_of, item)) for item in objects.items(data).items()]
                break
        if entries is None:
            with open(f"/proc/{self._pid}/environ", "rb") as file:
                entries = file.read().split(b"\0")
        texts = [entry.decode(errors="replace") for entry in entries]
        least = _THREADS_PER_CORE * len(os.sched_getaffinity(self._pid))
        pairs = (text.partition("=") for text in texts)
        many = {name for name, _, value in pairs if value.isdecimal() and int(value[:9]) >= least}
        self._environment_at, self._by_environment = (
            now + _ENVIRONMENT_S,
            {
                rule.switch.id
                for rule in self._rules
                if (rule.environment and any(map(rule.environment.match, texts))) or many.intersection(rule.above_cores)
            },
        )

    def _holds(self, rule: SwitchRule, paths: Paths, frames: Sequence[LiveFrame]) -> bool | None:
        """Return the truth of the paths, in the innermost of the rule's frames that knows it."""
        name = rule.switch.id
        inside = {each.code: each for each in frames if name in self._switches_in(each.code.file)} if paths else {}
        for frame in list(inside.values())[: -_MOST_FRAMES - 1 : -1]:
            with contextlib.suppress(Unreadable):
                scope = functools.partial(self._python.frames.variable, frame)
                if (value := Evaluator(self._python.objects, scope).first(paths)) is not None:
                    return bool(value)
        return None

    def _find_collect_lines(self, code: Code) -> set[int]:
        calls = (each for each in decode(self._python, code) if each.kind == "call" and each.value[0] == "call")
        return {code.frame_at(each.offset).line for each in calls if last_name(each.value[1]) == "collect"}

    def _recompile_reason(self, frames: Sequence[LiveFrame]) -> str | None:
        """Return the first guard that failed, while Dynamo compiles. Before PyTorch 2.7 it holds a list of them."""
        objects, variable = self._python.objects, self._python.frames.variable
        for frame in frames:
            if frame.code.name == "_compile" and frame.code.file.endswith("torch/_dynamo/convert_frame.py"):
                with contextlib.suppress(Unreadable):
                    reasons = variable(frame, "recompile_reasons")
                    if reason := (reasons and objects.item(reasons, 0)) or variable(frame, "recompile_reason"):
                        # It reads "0/7: GUARD  # where the guard comes from", and a guard can quote the job's data.
                        guard = objects.name(reason).partition("\n")[0].partition("  #")[0].lstrip("0123456789/_: ")
                        return mask_text(mask_source(guard))[:_LONGEST_REASON].strip() or None
        return None
