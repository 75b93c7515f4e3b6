"""The variables of `distcore run`, torchrun and Kubernetes.

A reader returns None if its launcher is absent, and a sentence if some of its variables are set but do not
make this process a rank.
"""

import attrs

from distcore.cluster import encoding
from distcore.cluster import environment as env
from distcore.cluster.address import Address
from distcore.cluster.schedulers.claims import Claim, Variables, names_loopback, read_ranks
from distcore.errors import ClusterError
from distcore.reading import brief

_POD_INDEX = "JOB_COMPLETION_INDEX"


def distcore_run(variables: Variables) -> Claim | None:
    names = (env.RANK, env.WORLD_SIZE, env.LOCAL_RANK, env.LOCAL_WORLD_SIZE)
    if not variables.has(*names, env.CLUSTER) or (variables.has(_POD_INDEX) and not variables.has(env.RANK)):
        return None
    claim = read_ranks(variables, *names)
    # Whoever sets these by hand names a coordinator too: nothing here tells one job from another.
    return attrs.evolve(claim, one_host=False, fields=encoding.from_document(variables.json(env.CLUSTER)))


def torchrun(variables: Variables) -> Claim | str | None:
    """Also serves the other launchers that follow PyTorch's ``env://`` convention."""
    if not variables.has("TORCHELASTIC_RUN_ID"):
        # The names are common ones, and batch scripts export WORLD_SIZE before they start any rank.
        if not variables.has("RANK"):
            return "WORLD_SIZE is set, but RANK is not" if variables.has("WORLD_SIZE") else None
        if not variables.has("WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR"):
            return "RANK is set, but WORLD_SIZE is not"
    claim = read_ranks(variables, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    if claim.world_size == 1 and not variables.has("TORCHELASTIC_RUN_ID", "LOCAL_RANK"):
        claim = attrs.evolve(claim, may_be_inherited=True)
    host, port = variables.text("MASTER_ADDR"), variables.count("MASTER_PORT")
    if not host or port is None:
        advice = "Or set both MASTER_ADDR and MASTER_PORT."
        return attrs.evolve(claim, one_host=False, advice=advice)
    host = host[1:-1] if host.startswith("[") and host.endswith("]") else host
    if host.count(":") == 1 or any(mark.isspace() or mark in "/[]," for mark in host) or not host:
        raise ClusterError(f"MASTER_ADDR is {brief(host)}. Give one host name or address, without a port.")
    if not 0 < port < 65536:
        raise ClusterError(f"MASTER_PORT is {port}. Give a port from 1 to 65535.")
    one_host = claim.one_host or (claim.local_world_size is None and names_loopback(host))
    return attrs.evolve(
        claim,
        one_host=one_host,
        identity=("torchrun", str(port), variables.text("TORCHELASTIC_RUN_ID")),
        coordinator=Address(host, port),
        port_is_taken=True,
    )


def kubernetes(variables: Variables) -> Claim | str | None:
    """An indexed job tells a pod its index, but neither the number of pods nor where they are."""
    if not variables.has(_POD_INDEX):
        return None
    size = variables.first(env.WORLD_SIZE, "WORLD_SIZE")
    if not variables.has(size):
        missing = f"{_POD_INDEX} is set, but {env.WORLD_SIZE} is not"
        if variables.has(env.COORDINATOR):
            raise ClusterError(f"{missing}. Set it to the Job's number of completions.")
        return f"{missing}, so the pods are independent"
    claim = read_ranks(variables, _POD_INDEX, size, env.LOCAL_RANK, env.LOCAL_WORLD_SIZE)
    job, _, index = variables.text("HOSTNAME").rpartition("-")
    pod = f"{job if job and index == str(claim.rank) else 'JOB'}-0"
    advice = f"With a headless Service as the pods' subdomain, that is {pod:.70}.SERVICE:29400."
    return attrs.evolve(claim, one_host=False, advice=advice)
