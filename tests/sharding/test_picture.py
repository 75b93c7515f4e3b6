from xml.etree import ElementTree

from distcore.sharding import Mesh, ShardingSpec

MESH = Mesh({"a": 2, "b": 2})


def test_text_with_a_shape():
    assert str(ShardingSpec(MESH, ("b", "a")).picture((1, 5))).splitlines()[1:] == [
        "+------------------+------------------+",
        "| device 0         | device 2         |",
        "| [0:1, 0:3]       | [0:1, 3:5]       |",
        "+------------------+------------------+",
        "| device 1         | device 3         |",
        "| [1:1, 0:3] empty | [1:1, 3:5] empty |",
        "+------------------+------------------+",
    ]


def test_copies_share_a_box():
    assert ShardingSpec(MESH, (None, "a")).picture().rows == (
        (("devices 0, 1", "[:, part 0]"), ("devices 2, 3", "[:, part 1]")),
    )
    assert ShardingSpec(MESH, ()).picture(()).rows == ((("devices 0, 1, 2, 3", "[...]"),),)


def test_names_stay_text():
    name = "<b>\x1b[2J&"
    spec = ShardingSpec(Mesh({name: 2}, name=name), [name])
    table = ElementTree.fromstring(spec._repr_html_())
    assert {element.tag for element in table.iter()} == {"table", "caption", "code", "tr", "td", "br"}
    assert table.find("caption/code").text == repr(spec)
    assert "\x1b" not in str(spec.picture())


def test_a_huge_mesh_gives_a_small_picture():
    picture = ShardingSpec(Mesh({"a": 64, "b": 64, "c": 16}), ("a", "b")).picture((640, 640))
    assert (len(picture.rows), len(picture.rows[0])) == (16, 8)
    assert picture.rows[-1][-1] == ("devices 65520, 65521, 65522, 65523 and 12 more", "[630:640, 630:640]")
