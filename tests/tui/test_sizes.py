import pytest
from msgspec.structs import replace
from rich.cells import cell_len

from mltop.model.gpu import MigInstance, Xid
from tests.tui.scripted import OTHER_JOB, START, demo, using

SIZES = [(40, 10), (41, 11), (59, 13), (76, 17), (80, 24), (109, 30), (110, 12), (133, 41), (40, 120), (400, 10)]
SIZES += [(400, 120)]
TOO_SMALL = [(1, 1), (7, 3), (12, 5), (39, 9), (3, 40), (120, 2), (120, 6)]
# Each leads on from the screen before it.
TOUR = ["", "1", "2", "3", "4", "escape h", "escape 2 escape e", "escape k", "enter", "n enter", "1", "2", "3", "4"]
TOUR += ["5", "down down enter", "f escape", "S", "T", "n", "escape"]
TOUR += ["F", "down", "F"]
TOUR += ["N", "1", "2", "3", "4", "5", "escape 1 escape", "escape"]
GPU_TOUR = ["escape escape 3 enter", "1", "2", "3", "4", "escape right_square_bracket", "right_square_bracket"]


def node(gpu_count):
    """The demo with as many GPUs, some of them in trouble, and names that are hard to draw."""
    instance = MigInstance(id=1, name="1g.10gb", memory_used_bytes=0, memory_total_bytes=2**33)
    xid = Xid(code=79, time=START, severity="critical", meaning="It fell off the bus.")
    oddities = [{}, {"instances": (instance,), "name": "显卡 é [/b]\x1b[2J"}, {"state": "stalled", "xids": (xid,)}]

    def rebuilt(snapshot):
        gpus = (replace(snapshot.gpus[0], index=n, uuid=f"GPU-{n}", **oddities[n % 3]) for n in range(gpu_count))
        processes = (replace(each, command=("訓練" * 90, "\x07[/x]"), user="é語") for each in snapshot.processes)
        return replace(snapshot, gpus=tuple(gpus), processes=tuple(processes))

    return [rebuilt(snapshot) for snapshot in demo()[-3:]]


@pytest.mark.slow
@pytest.mark.parametrize(("gpu_count", "ascii_only"), [(0, False), (1, False), (8, True), (64, False)])
async def test_every_screen_fills_every_terminal_exactly(gpu_count, ascii_only):
    seen = set()
    async with using(snapshots=node(gpu_count), ascii_only=ascii_only) as user:
        for keys in TOUR + GPU_TOUR * bool(gpu_count):
            await user.press(*keys.split())
            screen = user.app.screen
            seen.add(type(screen).__name__.removesuffix("Screen"))
            for width, height in TOO_SMALL + SIZES:
                drawn = screen.paint(width, height).lines
                lines = ["".join(each.text for each in screen.context.palette.segments(line)) for line in drawn]
                where = f"{width}x{height} after {keys!r}:\n" + "\n".join(lines)
                assert [cell_len(line) for line in lines] == [width] * height, where
                assert all(line.isprintable() and (line.isascii() or not ascii_only) for line in lines), where
            screen.redraw()
    assert seen == {
        "Overview",
        "Help",
        "Findings",
        "Environment",
        "Signal",
        "Confirm",
        "Process",
        "Network",
        *["Gpu"] * bool(gpu_count),
    }


async def test_the_last_of_64_gpus_and_of_500_processes_can_be_reached():
    snapshot = node(64)[-1]
    neighbour = next(each for each in snapshot.processes if each.pid == OTHER_JOB)
    crowd = tuple(replace(neighbour, pid=1000 + number) for number in range(500))
    async with using(snapshots=[replace(snapshot, processes=crowd)]) as user:
        await user.press("pagedown")
        assert " 1000 " not in user.selected
        await user.press("end")
        assert " 1499 " in user.selected and "500 of 500" in user.text
        await user.press("tab", "end")
        assert user.selected.split()[0] == "63"


async def test_an_empty_machine_points_to_the_demo_even_in_the_smallest_terminal():
    async with using(40, 10, [replace(demo()[-1], gpus=(), processes=())]) as user:
        assert "mltop --demo" in user.text
