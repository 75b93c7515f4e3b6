import surface

from distcore_torch import ddp, rows


def test_the_hook_for_ddp_keeps_its_signature():
    assert ddp.__all__ == ["register_comm_hook"]
    assert surface.signature(ddp.register_comm_hook) == "(rt, ddp, *, algorithm='auto', compression=None)"


def test_declaring_a_module_row_wise_keeps_its_signature():
    assert rows.__all__ == ["row_wise"]
    assert surface.signature(rows.row_wise) == "(module)"
