import pytest

from mltop.feeds.cluster.host_list import read_hosts
from mltop.model.hosts import host_ranges


def from_file(tmp_path, content):
    (path := tmp_path / "hosts").write_bytes(content)
    return read_hosts([f"@{path}"])


@pytest.mark.parametrize(
    ("values", "hosts"),
    [
        (["node[08-10],gpu7"], ("node08", "node09", "node10", "gpu7")),
        (["b a", "c,a"], ("b", "a", "c")),
        (["n[1, 3-4]"], ("n1", "n3", "n4")),
        (["r[1-2]n[1-2]"], ("r1n1", "r1n2", "r2n1", "r2n2")),
        (["n[1-3]!n2"], ("n1", "n3")),
        (["ada@n[1-2],pod/w-0,192.0.2.1,2001:db8::1"], ("ada@n1", "ada@n2", "pod/w-0", "192.0.2.1", "2001:db8::1")),
        (["n[1-2],gpu7!N2", "!n1"], ("gpu7",)),
        (["a:8,b:8"], ("a", "b")),
        (["Node1,node1"], ("Node1",)),
    ],
)
def test_lists(values, hosts):
    assert read_hosts(values) == hosts


@pytest.mark.parametrize(
    "content",
    [
        b"n1\nn2",
        b"\xef\xbb\xbf# rack 4\r\n\r\n  n1  # the head\r\n\tn2\r\n",
        b"n1\rn2\r",
        b"n1\nn1\nN1\nn2\nn2\n",
        b"n1 slots=8\nn2 slots = 8 max-slots=16\n",
        b"n1:8\nn2:8:ifhn=10.0.0.2\n",
        b"n1 8 n2 8\n",
        b"n1 8 all.q@n1 UNDEFINED\nn2 8 all.q@n2 UNDEFINED\n",
        b"n[1-2] slots=8\n",
    ],
)
def test_files_as_people_and_schedulers_keep_them(tmp_path, content):
    assert from_file(tmp_path, content) == ("n1", "n2")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("-oProxyCommand=x", "no host name"),
        ("-n[1-2]", "no host name"),
        ("a;b", "no host name"),
        ("$(id)", "no host name"),
        ("n*", "no host name"),
        ("n[1-", "no range"),
        ("n[5-1]", "no range"),
        ("n[1-99999999999]", "more than 4,096"),
        ("a[1-999]b[1-999]c[1-999]", "more than 4,096"),
        ("a[1-3000],b[1-3000]", "more than 4,096"),
        ("n1:2222", "port"),
        (" , ", "no host"),
        ("@/nowhere/hosts", "cannot read /nowhere/hosts"),
        ("@/dev/zero", "larger than"),
    ],
)
def test_refusals_name_the_cause(value, message):
    with pytest.raises(ValueError, match=message):
        read_hosts([value])


@pytest.mark.parametrize(
    ("content", "message"), [(b"n1\n\n-x\n", "line 3: '-x'"), ("n1".encode("utf-16"), "not UTF-8"), (b"#\n", "no host")]
)
def test_refusals_of_files(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        from_file(tmp_path, content)


def test_names_fold_into_ranges_or_a_count():
    assert host_ranges(["n03", "n01", "n02", "gpu7", "n01"]) == "gpu7,n[01-03]"
    assert host_ranges(f"10.0.{a}.{b}" for a in range(20) for b in range(20)) == "10.0.0.0, 10.0.0.1 and 398 more"
