"""The control plane: how the processes of a job find each other, exchange small values and notice failures.

No tensor travels here, and no framework is involved.

- `connection` and `listener`: authenticated connections that carry JSON.
- `monitor`: reads a set of connections, sends heartbeats and detects lost peers.
- `store`: the rendezvous, and exchanges through its first member.

Ranks, launchers and parameter servers all use those. Ranks also have:

- `messenger`: a rank's one listener, and messages to any other rank.
- `overlay` and `membership`: connections to a few neighbours, which carry failures, departures and polls.
- `stalls` and `main_thread`: whether this process is waiting for other ranks.
- `faults`: the diagnoses.
"""
