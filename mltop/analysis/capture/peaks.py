"""Vendors' published peaks: dense, with float32 accumulation. For float32 it is the TF32 peak, if a GPU has one."""

import re

_COLUMNS = ("float16", "bfloat16", "float32", "float64", "float8", "int8")
# By the whole name without its maker, as variants differ: TFLOP/s for each column, and then TB/s.
_TABLE: dict[str, tuple[float | None, ...]] = {
    r"V100-SXM2-\d+GB": (125, None, 15.7, 7.8, None, None, 0.9),
    r"V100-PCIE-\d+GB": (112, None, 14, 7, None, None, 0.9),
    r"T4": (65, None, 8.1, None, None, 130, 0.32),
    r"A[18]00-(SXM4|PCIE)-40GB|A100-PG509-200": (312, 312, 156, 19.5, None, 624, 1.555),
    r"A[18]00 80GB PCIe": (312, 312, 156, 19.5, None, 624, 1.935),
    r"A[18]00-SXM4-80GB|(A100-)?PG509-210": (312, 312, 156, 19.5, None, 624, 2.039),
    r"A10": (125, 125, 62.5, None, None, 250, 0.6),
    r"A10G": (70, 70, 35, None, None, 140, 0.6),
    r"A30": (165, 165, 82, None, None, 330, 0.933),
    r"A40": (149.7, 149.7, 74.8, None, None, 299.3, 0.696),
    r"L4": (121, 121, 60, None, 242, 242, 0.3),
    r"L20": (119.5, 119.5, 59.8, None, 239, 239, 0.864),
    r"L40": (181, 181, 90.5, None, 362, 362, 0.864),
    r"L40S": (362, 362, 183, None, 733, 733, 0.864),
    r"H20": (148, 148, 74, None, 296, 296, 4.0),
    r"H20-3e": (148, 148, 74, None, 296, 296, 4.8),
    r"H100 PCIe": (756, 756, 378, 51, 1513, 1513, 2.0),
    r"H100 NVL": (835.5, 835.5, 417.5, 60, 1670.5, 1670.5, 3.9),
    r"H100 80GB HBM3": (989.4, 989.4, 494.7, 66.9, 1978.9, 1978.9, 3.35),
    r"H800": (989.4, 989.4, 494.7, None, 1978.9, 1978.9, 3.35),
    r"H200 NVL": (835.5, 835.5, 417.5, 60, 1670.5, 1670.5, 4.8),
    r"H200": (989.4, 989.4, 494.7, 66.9, 1978.9, 1978.9, 4.8),
    r"GH200 (120|480)GB": (990, 990, None, None, None, None, 4.0),
    r"GH200 144G HBM3e": (990, 990, None, None, None, None, 4.9),
    r"B200": (2250, 2250, 1100, 37, 4500, 4500, 7.7),
    r"GB200": (2500, 2500, 1250, 40, 5000, 5000, 8.0),
    r"B300( SXM6( AC)?)?": (2250, 2250, 1125, None, 4500, None, 8.0),
    r"GB300": (2500, 2500, 1250, None, 5000, None, 8.0),
    r"RTX 6000 Ada Generation": (364.2, 364.2, 182.1, None, 728.5, 728.5, 0.96),
    r"RTX A6000": (154.8, 154.8, 77.4, None, None, 309.7, 0.768),
    r"RTX PRO 6000 Blackwell Workstation Edition": (503.8, 503.8, None, None, None, None, 1.792),
    r"RTX 3090": (71, 71, 35.6, None, None, 284, 0.936),
    r"RTX 4090": (165.2, 165.2, 82.6, None, 330.3, 660.6, 1.008),
    r"RTX 5090": (209.5, 209.5, 104.8, None, 419, 838, 1.792),
    # Each of the two dies of an MI250 or MI250X is a device, with half of the published figures.
    r"MI210|MI250": (181, 181, 45.3, 45.3, None, 181, 1.6),
    r"MI250X": (191.5, 191.5, 47.9, 47.9, None, 191.5, 1.6),
    r"MI300A": (980.6, 980.6, 490.3, 122.6, 1961.2, 1961.2, 5.3),
    r"MI300X( VF| OAM)?": (1307.4, 1307.4, 653.7, 163.4, 2614.9, 2614.9, 5.3),
    r"MI325X( VF| OAM)?": (1307.4, 1307.4, 653.7, 163.4, 2614.9, 2614.9, 6.0),
    r"MI350X( VF| OAM)?": (2309.6, 2309.6, 144.2, 72.1, 4614, 4614, 8.0),
    r"MI355X( VF| OAM)?": (2500, 2500, 157.3, None, 5000, 5000, 8.0),
}
_MAKER = r"(NVIDIA |AMD )?(Tesla |GeForce |Instinct )?"
# AMD's names do not tell these cards apart, nor a partition from a whole GPU. The number of compute units does.
_SHARED_NAME, _BY_UNITS = r"Radeon Graphics|MI250X ?/ ?MI250", {104: "MI250", 110: "MI250X"}
_WHOLE_UNITS = {"MI300A": 228, "MI300X": 304, "MI325X": 304, "MI350X": 256, "MI355X": 256}


def peak_of(device_name: str | None, dtype: str, units: int | None = None) -> tuple[float | None, float | None]:
    """Return the peak FLOP/s and bytes per second. Both are None for a MIG instance or a virtual GPU."""
    name = device_name or ""
    if units and re.search(_SHARED_NAME, name):
        name = _BY_UNITS.get(units, "")
    if units and any(model in name and units != whole for model, whole in _WHOLE_UNITS.items()):
        return None, None
    for pattern, (*tflops, terabytes_per_s) in _TABLE.items():
        if re.fullmatch(f"{_MAKER}({pattern})", name, re.IGNORECASE):
            return _tera(dict(zip(_COLUMNS, tflops, strict=True)).get(dtype)), _tera(terabytes_per_s)
    return None, None


def _tera(figure: float | None) -> float | None:
    return figure and figure * 1e12
