"""The meanings of Xid error codes, and the running tally of those that a GPU has reported."""

from collections.abc import Iterable
from datetime import datetime

from mltop.model.finding import SEVERITIES
from mltop.model.gpu import Xid

_MAX_KEPT = 16

_DEBUG = "Usually the application's fault; run it under compute-sanitizer."
_RESET = "Reset the GPU or reboot."
_RESTART = "Restart the application, and have the GPU checked if it recurs."
_HARMLESS = "No action is needed unless it recurs."
_FATAL_OR_NOT = "Its line in `dmesg` says whether it was fatal. If so, or if Xid 154 follows, reset the GPU."
_COPY_ENGINES = (39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136))
_MEDIA_ENGINES = (60, 68, 82, 83, 84, 86, 88, 89, *range(96, 106), 139, 142)
# Severities follow the immediate actions in NVIDIA's Xid catalog: `critical` for a reset, `info` for none.
_CATALOG: dict[tuple[int, ...], tuple[str, str]] = {
    (8,): ("warning", f"The GPU stopped processing. {_RESTART}"),
    (11, 25, 69): ("warning", f"The GPU was sent an invalid command. {_DEBUG}"),
    (13,): ("warning", f"A kernel raised an exception, such as an access out of range. {_DEBUG}"),
    (31,): ("warning", f"A kernel touched an address that is not mapped. {_DEBUG}"),
    (32, 80): ("warning", "A command stream reached the GPU corrupted. Check the PCIe link if it recurs."),
    (37, 38, 44, 66, 67): ("info", f"The firmware that switches contexts reported an error. {_HARMLESS}"),
    _COPY_ENGINES: ("warning", f"A copy engine raised an exception. {_RESTART}"),
    (43,): ("warning", f"The GPU stopped an application's work after a fault. {_DEBUG}"),
    (45,): ("info", "The driver cleaned up after a process that was killed or hit another error. Look for other Xids."),
    (46, 158): ("critical", f"The GPU timed out and stopped processing. {_RESET}"),
    (48,): ("critical", f"Memory had a double-bit ECC error. {_RESET}"),
    (54,): ("critical", "The board's auxiliary power is not connected. Check its cables."),
    _MEDIA_ENGINES: ("warning", f"A video or image engine raised an exception. {_RESTART}"),
    (61,): ("critical", f"An internal microcontroller hit a breakpoint. {_RESET}"),
    (62, 169): ("critical", f"An internal microcontroller halted. {_RESET}"),
    (63,): ("info", "A faulty memory row or page was marked for replacement. Reset the GPU when convenient."),
    (64,): ("critical", f"A faulty memory row or page could not be replaced. {_RESET}"),
    (74,): ("critical", f"An NVLink connection failed. {_RESET}"),
    (78,): ("warning", "A virtual GPU could not start. Update the host's and the guest's drivers."),
    (79,): ("critical", "The GPU fell off the bus. Reboot, and check its power, cooling and seating."),
    (92,): ("info", "Single-bit ECC errors are frequent. Watch for uncorrected ones."),
    (93,): ("info", f"The InfoROM was written more often than it is rated for. {_HARMLESS}"),
    (94,): ("warning", "An uncorrected ECC error hit one application. Restart it, and reset the GPU when convenient."),
    (95,): ("critical", f"An uncorrected ECC error could not be contained. {_RESET}"),
    (106, 107): ("info", "A test message from the management interface. No action is needed."),
    (109,): ("critical", f"A context switch timed out. {_RESET}"),
    (110,): ("critical", f"The GPU detected a security fault. {_RESET}"),
    (119,): ("critical", f"The GPU's system processor did not answer in time. {_RESET}"),
    (120,): ("critical", f"The GPU's system processor failed. {_RESET}"),
    (121,): ("info", f"The link between the GPU and a Grace CPU had an error. {_HARMLESS}"),
    (136,): ("critical", f"An NVLink connection could not be trained. {_RESET}"),
    (137,): ("info", "A peer GPU refused an access over NVLink. Look for other Xids, on that GPU too."),
    (140,): ("critical", f"The driver could not recover from an ECC error. {_RESET}"),
    (141,): ("info", f"CUDA's fast path had an error. {_HARMLESS}"),
    (143,): ("critical", f"The GPU failed to initialize. {_RESET}"),
    # These can be fatal or not. Only a status word in the kernel's log tells which.
    (144,): ("warning", f"NVLink's SAW unit had an error. {_FATAL_OR_NOT}"),
    (145,): ("warning", f"NVLink's RLW unit had an error. {_FATAL_OR_NOT}"),
    (146,): ("warning", f"NVLink's TLW unit had an error. {_FATAL_OR_NOT}"),
    (149,): ("warning", f"An NVLink connection had an error, and may be down. {_FATAL_OR_NOT}"),
    (147, 148): ("info", f"NVLink had an error that is not fatal. {_HARMLESS}"),
    (150,): ("critical", f"NVLink's MSE microcontroller failed. {_RESET}"),
    (151,): ("critical", "Confidential computing could not rotate its keys. Restart the virtual machine."),
    (152, 153): ("info", f"The deep learning accelerator had an error. {_HARMLESS}"),
    (154,): ("warning", "The driver changed the recovery action for this GPU. `nvidia-smi -q` names it."),
    (155,): ("critical", f"Software took an NVLink connection down. {_RESET}"),
    (156,): ("critical", f"A faulty part of the GPU was marked for replacement. {_RESET}"),
    (157, 161): ("info", "A faulty part of the GPU or of its memory could not be replaced. Have the GPU checked."),
    (159,): ("warning", f"The GPU's coherent link to the CPU had an error. {_RESTART}"),
    (160,): ("info", "A faulty memory channel was marked for replacement. Reset the GPU when convenient."),
    (162, 163): ("info", "Power smoothing was switched on or off."),
    (164, 165): ("info", "The circuit that smooths power is near the end of its life, or past it."),
    (166, 170): ("warning", "Encrypted NVLink had an error. Look for other Xids."),
    (167,): ("critical", f"The PCIe link had a fatal timeout. {_RESET}"),
    (168,): ("warning", "Errors in a protected region have reduced the GPU's memory. Have the GPU checked."),
    (171,): ("critical", f"The double-bit ECC error of Xid 48 was in DRAM. {_RESET}"),
    (172,): ("critical", f"The double-bit ECC error of Xid 48 was in SRAM. {_RESET}"),
    (999,): ("warning", "The driver could not tell which error this was. Look for `Xid` in `dmesg`."),
}
_MEANINGS = {code: meaning for codes, meaning in _CATALOG.items() for code in codes}
_UNLISTED = ("warning", "mltop does not know this error. Look it up in NVIDIA's Xid catalog.")


def tally(previous: tuple[Xid, ...], codes: Iterable[int], time: datetime) -> tuple[Xid, ...]:
    """Return one entry for each code, the most recent last. Past the limit, the oldest of the least severe go."""
    entries = {xid.code: xid for xid in previous}
    for code in codes:
        earlier = entries.pop(code, None)
        severity, meaning = _MEANINGS.get(code, _UNLISTED)
        count = earlier.count + 1 if earlier else 1
        entries[code] = Xid(code=code, time=time, count=count, severity=severity, meaning=meaning)
        if len(entries) > _MAX_KEPT:
            del entries[min(entries.values(), key=lambda xid: SEVERITIES.index(xid.severity)).code]
    return tuple(entries.values())
