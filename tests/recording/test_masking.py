"""What an earlier release let through does not leave its recordings."""

import pytest
from msgspec.structs import replace

from mltop.model.codec import encode
from mltop.model.native import NativeCapture
from mltop.model.nccl import Nccl
from mltop.model.process_group import CollectiveCall, CollectiveColumn, CollectiveKind, Hang
from mltop.model.snapshot import Source
from tests.recordings import played, read, record, save_lines

CODE, LOG_LINE = 'get(url, auth=("ada", "swordfish"))', "curl -u ada:swordfish"
CALL = CollectiveCall(name="barrier", group="g", number=1, code=CODE, usual=CollectiveKind(name="send", code=CODE))
HANG = Hang(cause="absent", group="0", number=1, columns=(CollectiveColumn(rank_ranges="0", calls=(None, CALL)),))


def leaky(process):
    profile = process.profile
    if profile:
        op = replace(profile.ops[0], code=CODE)
        threads = tuple(replace(each, top_op=op) for each in profile.threads)
        profile = replace(profile, ops=(op,), current_op=op, threads=threads)
    return replace(
        process,
        command=("train.py", "--db-pw", "swordfish"),
        profile=profile,
        native=NativeCapture(state="ok", profile=profile),
        nccl=Nccl(warnings=(LOG_LINE,)),
        groups=tuple(
            replace(group, collectives=tuple(replace(each, code=CODE) for each in group.collectives))
            for group in process.groups or ()
        ),
        last_collectives=(CALL,),
        workers=tuple(map(leaky, process.workers)),
    )


@pytest.mark.parametrize("store", [record, save_lines])
def test_stored_secrets_are_masked_as_they_are_read(tmp_path, store):
    stored = [
        replace(
            each,
            processes=tuple(map(leaky, each.processes)),
            findings=tuple(replace(finding, code=CODE, hang=HANG) for finding in each.findings),
            sources=(Source(name="transport", state="ok", detail=LOG_LINE),),
        )
        for each in played()[-2:]
    ]
    snapshots, losses = read(store(tmp_path / "run", stored))
    assert (len(snapshots), losses, b"swordfish" in encode(snapshots)) == (2, [], False)
    assert snapshots[-1].findings[0].code == 'get(url, auth=("***", "***"))'
