"""OpenSSH on each machine, with a key for the user and every host key known."""

import functools

from tests import needs
from tests.cluster.machines import USER
from tests.running import eventually


def start_sshd(machines):
    sshd = needs.program("sshd")
    first, host_key, own = machines.all[0], machines.folder / "host_key", machines.home / ".ssh"
    make_key = needs.program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f"
    first.run(*make_key, host_key, user="root")
    first.run("mkdir", own)
    first.run(*make_key, own / "id_ed25519")
    (own / f"{USER}.pub").symlink_to("id_ed25519.pub")
    (own / "known_hosts").write_text(f"node* {host_key.with_suffix('.pub').read_text()}")
    settings = f"AuthorizedKeysFile={own}/%u.pub", "StrictModes=no", "PidFile=none", "MaxStartups=100"
    for machine in machines.all:
        machine.run("mkdir", "/run/sshd", user="root")
        machine.start_daemon(sshd, "-D", "-e", "-f", "/dev/null", "-h", host_key, *(f"-o{each}" for each in settings))
    for machine in machines.all:
        eventually(functools.partial(machine.listens, 22))
