"""Hosts made of namespaces, joined by a switch. Nothing here touches the machine's own network."""

import os
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

from running import MARK, marked_processes, send, wait_until

NAMES = ["alpha", "beta", "gamma"]
# Stands in for sshd: what it runs descends from no process of the command.
SERVE = 'exec 3<>"$0"; while read -r line <&3; do sh -c "$line" 3<&- & done'


def can_make_hosts():
    probe = ["unshare", "--net", "--uts", "--mount", "ip", "link", "add", "type", "veth"]
    return all(map(shutil.which, ["unshare", "nsenter", "ip"])) and (
        subprocess.run(probe, capture_output=True).returncode == 0
    )


class Hosts:
    """Each has its own name, address, shared memory and temporary files. Only the first sees what
    is in `runs`."""

    def __init__(self, folder):
        self.folder, self.runs = folder, folder / "runs"
        self.mark = uuid.uuid4().hex
        self.servers = {}
        self.mpirun = "mpirun"
        for name in ("runs", "temporary"):
            (folder / name).mkdir()
        addresses = {name: f"10.77.0.{number}" for number, name in enumerate(NAMES, 1)}
        lines = [f"{address} {name}\n" for name, address in addresses.items()]
        (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(lines))
        agent = folder / "agent"
        agent.write_text(f'#!/bin/sh\nhost=$1\nshift\nprintf "%s\\n" "$*" > "{folder}/$host"\n')
        agent.chmod(0o755)
        self.environment = dict.fromkeys(
            ("OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent"), str(agent)
        )

        self.start("switch")
        self.run("switch", "ip link add bridge0 type bridge; ip link set bridge0 up")
        for name, address in addresses.items():
            self.start(name)
            self.plug_in(name, address)

    def start(self, name):
        os.mkfifo(self.folder / name)
        variables = {MARK: f"{self.mark}{name}", "TMPDIR": str(self.folder / "temporary")}
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", SERVE, self.folder / name]
        server = self.servers[name] = subprocess.Popen(command, env=os.environ | variables)
        wait_until(lambda: Path(f"/proc/{server.pid}/fd/3").is_fifo())
        assert os.readlink(f"/proc/{server.pid}/ns/net") != os.readlink("/proc/self/ns/net")

    def plug_in(self, name, address):
        port = f"ip link add {name} master bridge0 up type veth peer name eth0"
        self.run("switch", f"{port} netns {self.servers[name].pid}")
        self.run(name, f"hostname {name}; mount --bind {self.folder}/hosts /etc/hosts")
        self.run(name, f"ip address add {address}/24 dev eth0; ip link set eth0 up")
        self.run(name, "ip link set lo up")
        for private in ["/dev/shm", self.folder / "temporary", *[self.runs] * (name != NAMES[0])]:
            self.run(name, f"mount -t tmpfs none {private}")

    def on(self, name):
        """The words that run a command there."""
        return ["nsenter", f"--target={self.servers[name].pid}", "--net", "--uts", "--mount"]

    def run(self, name, script):
        subprocess.run([*self.on(name), "sh", "-ec", script], check=True)

    def connect(self, name, connected):
        """Packets to and from a host that is not connected vanish, with no word to the sender."""
        self.run("switch", f"ip link set {name} {'master bridge0' if connected else 'nomaster'}")

    def processes(self, name):
        """Those that the agent has started there."""
        found = marked_processes(f"{self.mark}{name}")
        return [process for process in found if process != self.servers[name].pid]

    def close(self):
        for name, server in self.servers.items():
            for process in self.processes(name):
                send(process, signal.SIGKILL)
            server.kill()
            server.wait()
