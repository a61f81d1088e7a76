"""The instances of a GPU that MIG divides."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mltop.collectors.nvml.calls import CallError, Code, Handle, call, text
from mltop.collectors.nvml.figures import memory
from mltop.collectors.nvml.probe import Fields, Probe
from mltop.model.gpu import MigInstance

# A compute instance's name puts its own share first, as in `MIG 1c.3g.40gb`.
_PROFILE = re.compile(r"\d+g\.\d+gb\S*")


class MigDevice(NamedTuple):
    """A compute instance. Several can share one GPU instance."""

    handle: Handle
    instance: int
    uuid: str | None
    profile: str | None


def is_enabled(handle: Handle) -> bool:
    current, _pending = call("nvmlDeviceGetMigMode", handle)
    return bool(current)


def list_devices(probe: Probe) -> list[MigDevice]:
    devices = []
    for slot in range(call("nvmlDeviceGetMaxMigDeviceCount", probe.handle)):
        try:
            handle = call("nvmlDeviceGetMigDeviceHandleByIndex", probe.handle, slot)
            instance = call("nvmlDeviceGetGpuInstanceId", handle)
        except CallError as error:
            # Slots can be sparse, and a container may be allowed only some of them.
            if error.code in (Code.NOT_FOUND, Code.NO_PERMISSION):
                continue
            raise
        uuid = probe.attempt("an instance's UUID", text, "nvmlDeviceGetUUID", handle)
        name = probe.attempt("an instance's name", text, "nvmlDeviceGetName", handle)
        profile = _PROFILE.search(name or "")
        devices.append(MigDevice(handle, instance, uuid, profile[0] if profile else None))
    return devices


def read_instances(
    devices: Sequence[MigDevice], activity: Mapping[int | None, Fields], probe: Probe
) -> tuple[MigInstance, ...]:
    instances: dict[int, MigInstance] = {}
    for device in devices:
        if device.instance not in instances:
            sizes = probe.attempt("an instance's memory", memory, device.handle) or {}
            instances[device.instance] = MigInstance(
                id=device.instance,
                uuid=device.uuid,
                name=device.profile,
                memory_used_bytes=sizes.get("memory_used_bytes"),
                memory_total_bytes=sizes.get("memory_total_bytes"),
                **activity.get(device.instance, {}),
            )
    return tuple(instances.values())
