"""Queries of SLURM's nodes and queue. They avoid `sacct`, since accounting is optional."""

import subprocess
from dataclasses import dataclass

from pomona.errors import InputError, RunError


@dataclass(frozen=True)
class NodeLimits:
    """The largest resources of any one node in a partition."""

    cpu_count: int
    megabytes: int
    has_gpus: bool


def query_node_limits(partition: str | None) -> NodeLimits:
    """Return the limits of `partition`, or of the default partition.

    With None, `has_gpus` covers all partitions, so that SLURM rejects a default one without GPUs.
    """
    options = [f"--partition={partition}"] if partition else []
    lines = _run_command("sinfo", "--noheader", "--exact", "--format=%P|%c|%m|%G", *options)
    if not (rows := [line.split("|") for line in lines]):
        raise InputError(f"SLURM has no partition {partition}. `sinfo` lists them.")
    selected = [row for row in rows if partition or row[0].endswith("*")] or rows
    cpu_count, megabytes = (max(int(row[column].rstrip("+")) for row in selected) for column in (1, 2))
    return NodeLimits(cpu_count, megabytes, any("gpu" in row[3] for row in rows))


def query_job_states() -> dict[str, str]:
    """Return the state of each of the user's active jobs by ID: `running`, or `pending (Resources)`."""
    lines = _run_command("squeue", "--me", "--all", "--noheader", "--array", "--format=%i|%T|%r")
    return {
        job_id: state.lower() + (f" ({reason})" if state == "PENDING" and reason != "None" else "")
        for job_id, state, reason in (line.split("|", 2) for line in lines)
    }


def query_first_node_address(node_list: str) -> str:
    """Return the network address of the first node in `node_list`, whose SLURM name need not resolve."""
    node = _run_command("scontrol", "show", "hostnames", node_list)[0]
    return _run_command("sinfo", "--all", "--noheader", "--Node", f"--nodes={node}", "--format=%o")[0]


def _run_command(*argv: str) -> list[str]:
    try:
        return subprocess.run(argv, capture_output=True, text=True, check=True).stdout.splitlines()
    except FileNotFoundError:
        raise InputError(f"SLURM's command `{argv[0]}` is not installed on this machine.") from None
    except subprocess.CalledProcessError as error:
        raise RunError(f"`{argv[0]}` failed: {error.stderr.strip()}") from None
