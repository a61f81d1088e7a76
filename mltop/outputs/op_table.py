"""A profile's operations as a table, and how far to trust it."""

from mltop.model.profile import Op, Profile
from mltop.outputs.bars import phase_name
from mltop.outputs.columns import Column
from mltop.outputs.lines import Line, plain
from mltop.outputs.units import DASH, duration, plural, short_site


def share(pct: float) -> str:
    return f"{pct:.0f}%" if pct >= 9.95 else f"{pct:.1f}%"


def describe_sampling(profile: Profile) -> str:
    return (
        f"{duration(profile.window_s)} window, {plural(profile.samples, 'sample')}, "
        f"margin {profile.margin_pct:.0f} points, {profile.lost_pct:.0f}% lost"
    )


def _site(op: Op, width: int) -> Line:
    return DASH if op.site is None else plain(op.site if len(op.site) <= width else short_site(op.site))


OP_COLUMNS: list[Column[Op]] = [
    Column("TIME", "", lambda op, _: plain(share(op.pct)), 4, 0),
    Column("PHASE", "", lambda op, _: phase_name(op.phase), 9, 3, right=False, fit_to=13),
    Column("OPERATION", "", lambda op, _: plain(op.name), 14, 1, right=False, grow_to=32),
    Column("YOUR CODE", "", _site, 14, 2, right=False, grow_to=200),
]
