"""Real cards show a dash exactly where they lack a figure."""

import contextlib
import re

import pytest

from tests.running import MLTOP, eventually
from tests.standin import cards
from tests.standin.driver import Driver

pytestmark = pytest.mark.live

# A line of the GPU screen, with a group for each figure, and the stand-in's names for those figures.
FACTS = {
    r"Busy +UTIL (\S+)  memory (\S+)": "util memory_util",
    r"Activity +SM (\S+)  tensor (\S+)  DRAM (\S+)": "gpm gpm gpm",
    r"Memory {2,}(\S+)": "memory_used",
    r"Power {2,}(-|\d+).*state (\S+)": "power_mw pstate",
    r"Cooling +(\S+)  memory (\S+)  fan (\S+)": "temperature_c memory_temperature_c fan",
    r"Clocks MHz +SM (-|\d+)\S*  memory (-|\d+)": "sm_clock_mhz memory_clock_mhz",
    r"Throttled +(\S+)": "clock_reasons",
    r"PCIe +rx (\S+).* tx (\S+)": "pcie_rx_kb_s pcie_tx_kb_s",
    r"PCIe link +gen (-|\d+).* lanes (-|\d+).* replays (\S+)": "pcie_generation pcie_width pcie_replays",
    r"NVLink +rx (\S+)": "nvlinks",
    r"Video +encoder (\S+)  decoder (\S+)": "encoder_util decoder_util",
    r"ECC errors +corrected (\S+)  uncorrected (\S+)": "ecc_corrected ecc_uncorrected",
    r"Bad rows +corrected (\S+)  uncorrected (\S+)": "remapped_corrected remapped_uncorrected",
}
COLUMNS = {"UTIL": "util", "SM": "gpm", "MEM GiB": "memory_used", "TEMP": "temperature_c", "FAN": "fan"}
COLUMNS |= {"POWER W": "power_mw", "SM MHz": "sm_clock_mhz", "PCIE RX": "pcie_rx_kb_s"}


@pytest.fixture
def rack(tmp_path, terminal):
    """All the cards in one machine, and a terminal on it."""
    gpus = [cards.load(path) for path in cards.captures()] or pytest.skip("MLTOP_CAPTURES names no captures")
    for index, gpu in enumerate(gpus):
        gpu.uuid, gpu.pci_bus_id, gpu.minor = f"GPU-{index:08}", f"00000000:{index + 1:02X}:00.0", index
    return gpus, terminal(200, 60, env=Driver(tmp_path, gpus).env)


def test_once_shows_dashes_exactly_where_a_card_lacks_a_figure(rack):
    gpus, tmux = rack
    tmux.run(MLTOP, "--once", "--user", "54321")
    tmux.wait_for("^status=0")
    heading, *rows = (line for line in tmux.screen().splitlines() if re.match(r" *(#|\d+)  ", line))
    for gpu, row in zip(gpus, rows, strict=True):
        for title, field in COLUMNS.items():
            cell = row[: heading.index(f" {title} ") + 1 + len(title)].split()[-1]
            assert cell.startswith("-") == (getattr(gpu, field) is None), f"{title}:\n{heading}\n{row}"


def dashes_on(screen):
    lines = (re.search(f"│ {pattern}", screen) for pattern in FACTS)
    return [line and [figure.startswith("-") for figure in line.groups()] for line in lines]


def test_the_gpu_screen_shows_dashes_exactly_where_a_card_lacks_a_figure(rack):
    gpus, tmux = rack
    tmux.run(MLTOP, "--no-stacks", "--interval", "0.3", "--user", "54321")
    tmux.wait_for(r"POWER W(.*\n)*.*last [2-9]s")
    tmux.press("3", "Enter", "Space")
    for index, gpu in enumerate(gpus):
        tmux.wait_for(rf"› GPU {index} .*PAUSED(.*\n)*.*UUID +{gpu.uuid}(.*\n)*.*Xid events")
        lacking = [[getattr(gpu, field) is None for field in fields.split()] for fields in FACTS.values()]
        with contextlib.suppress(AssertionError):  # the lower lines may still be the previous card's
            eventually(lambda lacking=lacking: dashes_on(tmux.screen()) == lacking)
        assert dashes_on(screen := tmux.screen()) == lacking, screen
        tmux.press("]")
