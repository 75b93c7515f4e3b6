"""Connections, failures and the order of collectives, for `cluster`, `tensors` and `collectives`."""
