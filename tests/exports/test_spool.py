import io

from mltop.outputs.export.spool import Spool


def test_streams_come_back_whole_and_apart():
    spool, file_bytes = Spool(file := io.BytesIO(), most_held_bytes=50), 0
    for number in range(1000):
        spool.add(number % 7, piece := b"%d," % number)
        file_bytes += len(piece)
    assert len(file.getvalue()) > file_bytes - 50
    for stream in range(7):
        assert b"".join(spool.read(stream)) == b"".join(b"%d," % number for number in range(stream, 1000, 7))
