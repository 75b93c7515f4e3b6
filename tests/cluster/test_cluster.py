import pytest

import distcore as dc


@pytest.mark.parametrize(("text", "host"), [("node-1:29500", "node-1"), ("[::1]:29500", "::1")])
def test_an_address_has_brackets_only_when_joined(text, host):
    address = dc.Address.parse(text)
    assert (address.host, address.port, str(address)) == (host, 29500, text)


@pytest.mark.parametrize(
    "text", ["", "host", ":80", "host:", "host:0", "host:65536", "::1:80", "host:-1", "h:²", 80]
)
def test_bad_addresses(text):
    with pytest.raises(dc.ClusterError, match="not an address"):
        dc.Address.parse(text)


@pytest.mark.parametrize("parts", [("host", "80"), ("host", 80.5), (None, 80)])
def test_an_address_is_text_and_a_whole_number(parts):
    with pytest.raises(dc.ClusterError, match="not an address"):
        dc.Address(*parts)


@pytest.mark.parametrize("share", [(2, 2), (-1, 2), (0.5, 2), ("0", 2), (0, None)])
def test_a_share_of_the_input_must_exist(share):
    with pytest.raises(dc.ArgumentError, match="no share"), dc.infeed_scope(*share):
        pass


def test_without_a_launcher_a_job_has_one_process():
    assert dc.Cluster.detect({"PATH": "/bin"}) == dc.Cluster(rank=0, world_size=1)


def test_a_cluster_survives_the_environment():
    cluster = dc.Cluster(rank=5, world_size=8, local_rank=1, local_world_size=4, coordinator="[::1]:1234")
    assert dc.Cluster.detect(cluster.to_environ()) == cluster
    assert len({cluster, dc.Cluster.detect(cluster.to_environ())}) == 1


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({"DISTCORE_RANK": "one", "DISTCORE_WORLD_SIZE": "2"}, "DISTCORE_RANK is 'one'"),
        ({"DISTCORE_RANK": "1"}, "Set both"),
        (
            {"DISTCORE_RANK": "2", "DISTCORE_WORLD_SIZE": "2"},
            "DISTCORE_RANK is 2 and DISTCORE_WORLD_SIZE is 2",
        ),
        ({"DISTCORE_RANK": "1", "DISTCORE_WORLD_SIZE": "2"}, "Set DISTCORE_COORDINATOR"),
    ],
)
def test_bad_variables_are_named(environ, message):
    with pytest.raises(ValueError, match=message):
        dc.Cluster.detect(environ)
