"""A host that drops packets is left, and one that is slow or blocked is not."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from trio_pgpool.testing import temporary_server

# In a user namespace too, unless we are root.
UNSHARE = ["unshare", "--net"] + ["--map-root-user"] * bool(os.geteuid())


def run_in_a_namespace(server, dsn, *arguments):
    probe = "ip link set lo up && nft add table inet probe && ss -t"
    try:
        subprocess.run([*UNSHARE, "sh", "-c", probe], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this needs network namespaces, iproute2 and nftables")
    socket = f"{server.socket_dir}/.s.PGSQL.{server.port}"
    command = [sys.executable, "-m", "tests.supervisor.dropped_packets", dsn, socket, *arguments]
    root = Path(__file__).parents[2]
    output = subprocess.run([*UNSHARE, *command], cwd=root, stdout=subprocess.PIPE, timeout=100)
    return json.loads(output.stdout)


def test_a_silent_host_is_left_and_a_live_one_never(pg_server, pg_dsn):
    results = run_in_a_namespace(pg_server, pg_dsn)
    failover = results["failover"]
    assert failover["at second"] >= 1
    lost = [error for error in failover["errors"] if error.startswith("ConnectionLost")]
    assert ["acknowledged nothing" in error for error in lost] == [True, True]
    assert any("the host or the network is down" in error for error in failover["errors"])
    assert not any("shorten" in error for error in failover["errors"]), failover
    assert (results["slow"], results["blocked"]) == ("SELECT 1", "COPY 1500")
    assert "acknowledged nothing" in results["blocked, then dropped"]


def test_a_primary_that_drops_packets_is_left_for_its_promoted_standby():
    with temporary_server() as primary, primary.standby() as standby:
        standby.promote()
        socket = f"{standby.socket_dir}/.s.PGSQL.{standby.port}"
        results = run_in_a_namespace(primary, primary.dsn, "promoted", socket)
    assert results == {"port": str(standby.port)}
