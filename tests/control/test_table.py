"""Descriptions of calls, and the message that shows how they differ."""

import numpy as np

from distcore import Mesh, ShardingSpec
from distcore.control.checks.description import LEAF, Description, describe, named
from distcore.control.checks.table import Row, report

VECTOR = ((3,), "float32")


def digest(**options):
    return Description("call", tuple(options.items()), None, ()).digest


def test_arguments_that_mean_the_same_have_one_digest():
    mesh = Mesh({"x": 2, "y": 2})
    assert digest(root=1) == digest(root=np.int64(1)) != digest(root=2)
    assert digest(algorithm=object()) == digest(algorithm=object())
    assert digest(spec=ShardingSpec(mesh, ["x"])) == digest(spec=ShardingSpec(mesh, [("x",), None]))
    assert digest(spec=ShardingSpec(mesh, ["x"])) != digest(spec=ShardingSpec(mesh, [None, "x"]))
    assert describe("call", (("shape", [2, 3]),)).digest == describe("call", (("shape", (2, 3)),)).digest


def test_meshes_that_differ_only_far_into_their_devices_differ():
    assert digest(mesh=Mesh({"x": 64}, [*range(62), 63, 62])) != digest(mesh=Mesh({"x": 64}))


def test_equal_ranks_share_a_row():
    usual = describe("broadcast", (("root", 0), ("algorithm", "auto")), named("ab"), (VECTOR, VECTOR))
    other = describe(
        "broadcast", (("root", 1), ("algorithm", "auto")), named("ab"), (VECTOR, ((4,), "float32"))
    )
    rows = [
        Row([0, 1, 2, 5], usual.spelled_out(), "train.py:7"),
        Row([3, 4], other.spelled_out(), "train.py:9"),
    ]
    assert report(rows, "Agree.").splitlines() == [
        "Ranks disagree on the shape and the root:",
        "    ranks   call       value              root  line",
        "    0-2, 5  broadcast  ['b']: float32[3]  0     train.py:7",
        "    3-4     broadcast  ['b']: float32[4]  1     train.py:9",
        "Agree.",
    ]


def test_the_message_is_short_and_plain_whatever_was_passed():
    rows = []
    for rank in range(1000):
        options = tuple((f"option {n}", f"{'x' * 9999}\x1b[2J{rank}") for n in range(20 * (rank < 9)))
        call = describe("all_reduce", options, LEAF, (((rank,) * 200, "float32"),))
        rows.append(Row([rank], call.spelled_out(), f"{'/folder' * 99}/train.py:{rank}"))
    message = report(rows, "Agree.")
    assert len(message) < 5000
    assert "\x1b" not in message
    assert "[2J7" in message
    assert "/train.py:7\n    and 992 more ranks" in message


def test_a_description_does_not_depend_on_an_equal_argument_of_another_type_before_it():
    describe("call", (("root", 1.0),))
    assert describe("call", (("root", 1),)).digest == digest(root=1)
