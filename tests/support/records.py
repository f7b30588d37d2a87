"""Timing records of jobs that no test could run, made from a released one."""

import copy
import json

from mpiinfer.devices.assignment import HostAssignment
from mpiinfer.report.comparison import Run
from mpiinfer.report.gpus import host_record
from mpiinfer.report.record import from_json, imbalance, to_json
from mpiinfer.report.text import render
from tests.support.machine import discovery_of
from tests.support.samples import ROOT

# As released. Never edit it: it stands for the records that users have stored.
STORED_PATH = ROOT / "tests" / "report" / "schema-1.timing.json"
STORED = json.loads(STORED_PATH.read_text())


def record_of(hosts, cards=({},), ranks_a_host=1, **seconds):
    """Each rank does 5,200,000 inferences on a card, in 4 s unless `seconds` says otherwise."""
    ranks, assignments = [], []
    phases = dict.fromkeys(STORED["ranks"][0]["seconds"], 0.0) | {"setup": 0.5, "inference": 4.0}
    for number in range(hosts):
        own = range(number * ranks_a_host, (number + 1) * ranks_a_host)
        host = HostAssignment(
            f"node{number}", "local-rank", dict.fromkeys(own, discovery_of(cards))
        )
        host.simulate()
        assignments.append(host)
        for local, rank in enumerate(own):
            gpu = {"index": host.claimed[rank].index, "name": "Card"}
            gpu["pci_id"] = host.claimed[rank].pci_id
            entry = copy.deepcopy(STORED["ranks"][0])
            entry |= {"rank": rank, "local_rank": local, "host": host.host, "gpu": gpu}
            entry |= {"backend": "cuda", "device": f"GPU {gpu['index']} (Card)"}
            entry |= {"fallback_reason": None, "iterations": 100_000, "inferences": 5_200_000}
            entry["seconds"] = phases | seconds
            ranks.append(entry | {"seconds_from_barrier": entry["seconds"]["inference"]})
    hosts = json.loads(to_json({"hosts": list(map(host_record, assignments))}))
    record = STORED | {"iterations": 100_000 * len(ranks), "inferences": 5_200_000 * len(ranks)}
    return totalled(record | {"ranks": ranks} | hosts)


def slow_down(rank, factor):
    rank["inferences_per_second"] /= factor
    rank["seconds_from_barrier"] *= factor
    rank["seconds"]["inference"] *= factor


def totalled(record):
    """With the totals that follow from its ranks."""
    ranks = record["ranks"]
    for rank in ranks:
        rank["inferences_per_second"] = rank["inferences"] / rank["seconds"]["inference"]
    seconds = max(rank["seconds_from_barrier"] for rank in ranks)
    untimed = sum(ranks[0]["seconds"].values()) - ranks[0]["seconds"]["inference"]
    return record | {
        "inference_seconds": seconds,
        "inferences_per_second": record["inferences"] / seconds,
        "total_seconds": untimed + seconds,
        "imbalance": imbalance(from_json(record).ranks),
    }


def report_of(record):
    return render(from_json(record))


def runs_of(records):
    """From the records by their labels."""
    return [Run(label, from_json(record)) for label, record in records.items()]
