from mltop.analysis.network.connections import Connections
from mltop.model.readings import ConnectionReading, TcpSocket
from tests.outputs import made


def test_a_tcp_reading_that_is_late_keeps_the_last_rates():
    process, connections = made.process(100), Connections()
    for read_at in (1, 2, 2):
        socket = TcpSocket("10.0.0.2", False, 1000 * read_at, 0, 0, 0)
        connections.update({process.key: ConnectionReading(read_at=read_at, sockets={7: socket})})
    assert connections.attach(process, None).tcp_tx_bytes_per_s == 1000
