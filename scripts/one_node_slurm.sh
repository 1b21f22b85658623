#!/bin/sh
# Runs a command beside a real SLURM on this machine, and then stops SLURM.
#
#     sudo scripts/one_node_slurm.sh .venv/bin/pytest -m slow tests/slow/test_clusters.py
#
# It needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2. The daemons listen on every
# interface, so they get a network that has only loopback, and a process namespace that ends with the command.
# The partition `pair` lists the machine as two nodes, to test multi-node runs.
set -eu

if [ $$ != 1 ]; then
    exec unshare --net --uts --pid --mount-proc --kill-child sh "$0" "$@"
fi
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # without an address besides 127.0.0.1, name lookups fail
hostname localhost

directory=$(mktemp -d)
trap 'rm -rf "$directory"' EXIT
chmod 755 "$directory"
mkdir "$directory/state"
echo CgroupPlugin=cgroup/v1 > "$directory/cgroup.conf"
export SLURM_CONF="$directory/slurm.conf"
node="NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000"
cat > "$SLURM_CONF" <<END
ClusterName=pomona-test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$directory/munge.socket,cred_expire=5
StateSaveLocation=$directory/state
SlurmdSpoolDir=$directory/spool-%n
SlurmctldPidFile=$directory/slurmctld.pid
SlurmdPidFile=$directory/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=1
SlurmdParameters=config_overrides
MpiDefault=none
NodeName=first Port=6831 $node
NodeName=second Port=6832 $node
PartitionName=main Nodes=first Default=YES State=UP
PartitionName=pair Nodes=first,second State=UP
END

wait_until() {
    for _ in $(seq 60); do
        if eval "$1" 2> /dev/null; then return; fi
        sleep 0.5
    done
    tail "$directory"/*.log >&2
    exit 1
}

mungekey --create --keyfile "$directory/munge.key"
munged --foreground --force --key-file "$directory/munge.key" --socket "$directory/munge.socket" \
    --pid-file "$directory/munge.pid" --seed-file "$directory/munge.seed" > "$directory/munged.log" 2>&1 &
wait_until '[ -S "$directory/munge.socket" ]'
slurmctld -D > "$directory/slurmctld.log" 2>&1 &
for name in first second; do
    slurmd -D -N $name > "$directory/$name.log" 2>&1 &
done
wait_until '[ "$(sinfo --noheader --partition pair --format %D%t)" = 2idle ]'
"$@"
