"""Which tasks of a cluster share collectives."""

from distcore.backend import Backend
from distcore.cluster import Cluster
from distcore.errors import ClusterError, UnsupportedError
from distcore.placement.places import uses_servers


def collective_cluster(cluster: Cluster, backend: type[Backend]) -> Cluster:
    """Return the cluster of this task's collectives. Unless it is a synchronous worker, it is alone."""
    if cluster.asynchronous and (cluster.has_parameter_servers or cluster.worker.replicas > 1):
        if "servers" not in backend.parts:
            raise UnsupportedError(
                "This framework has no engine for parameter servers, which asynchronous training needs. Set "
                'mode = "sync" and leave out the ps job; a plan with fsdp spreads the variables over the '
                "workers. For asynchronous training, use the torch or tensorflow backend."
            )
        backend.part("servers").check_start(cluster)
        if not cluster.has_parameter_servers or cluster.ps.name == cluster.worker.name:
            raise ClusterError(
                f"The {cluster.worker.replicas} asynchronous workers have no parameter servers in processes "
                "of their own. Describe a ps job whose name differs from the workers', or set mode to 'sync'."
            )
        if uses_servers(cluster) and not cluster.ps.addresses:
            raise ClusterError(
                "ps.targets is empty, so the workers cannot find the servers. Give each server a HOST:PORT, "
                "or start the job with `distcore run --cluster`, which chooses them."
            )
    return cluster if cluster.is_worker and not uses_servers(cluster) else Cluster()
