#!/bin/bash
# Runs a command beside a Slurm of one node with two GPUs. Start it in namespaces of its own.
set -eu
mount -t tmpfs -o mode=755 none /run
# MPICH names its shared memory after the job's id, which is 1 in each of these Slurms.
mount -t tmpfs none /dev/shm
printf '127.0.0.1 localhost\n192.0.2.1 node1\n' >/run/hosts
mount --bind /run/hosts /etc/hosts
hostname node1
ip link set lo up
ip link add eth0 type veth peer name eth1 # with only the loopback, Slurm resolves no name
ip address add 192.0.2.1/24 dev eth0
ip link set eth0 up
ip link set eth1 up

mkdir /run/munge /run/slurm
mungekey --create --keyfile /run/munge/key
munged --force --key-file /run/munge/key --log-file /run/munge/log --seed-file /run/munge/seed

export SLURM_CONF=/run/slurm/slurm.conf
cat >$SLURM_CONF <<'END'
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
GresTypes=gpu
NodeName=node1 CPUs=4 Gres=gpu:2 State=IDLE
PartitionName=all Nodes=node1 Default=YES
END
echo 'Name=gpu File=/dev/null,/dev/zero' >/run/slurm/gres.conf
slurmctld
slurmd
# A step that starts before the node has registered may lose its output.
until scontrol show node | grep -q 'SlurmdStartTime=[0-9]'; do sleep 0.05; done
"$@"
