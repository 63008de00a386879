"""A save can be read back, or fails before it replaces the old file."""

from collections import Counter, OrderedDict
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.utils.serialization import config

from gpytorch_dekl._files import archive


@pytest.mark.parametrize("setting", [{"save.compute_crc32": False}, {"load.mmap": True}], ids=str)
def test_torchs_settings_neither_spoil_a_file_nor_are_changed(setting, tmp_path):
    with config.patch(setting):
        before = config.get_config_copy()
        archive.save(tmp_path / "file", "test", {"weight": torch.arange(3)})
        with archive.reading(tmp_path / "file", "test") as content:
            weight = content["weight"]
        assert config.get_config_copy() == before
    assert weight.tolist() == [0, 1, 2]


@pytest.mark.parametrize(("value", "name"), [(np.float32(1), "numpy"), (Fraction(1, 2), "fractions.Fraction")])
def test_what_cannot_be_read_is_named_and_the_old_file_stays(value, name, tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises(TypeError, match=f"Cannot save file: it would hold .*{name}"):
        archive.save(tmp_path / "file", "test", {"nested": [{"value": value}]})
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_numpy_values_become_plain_in_containers_that_keep_their_kinds(tmp_path):
    two = np.int64(2)
    given = [Counter([two]), OrderedDict(a=np.eye(1)), {two: (np.float32(0.5), np.str_("b"))}, {two}, [two]]
    archive.save(tmp_path / "file", "test", {"values": archive.plain(given)})
    with archive.reading(tmp_path / "file", "test") as content:
        values = content["values"]
    assert values == [{2: 1}, {"a": [[1.0]]}, {2: (0.5, "b")}, {2}, [2]]
    assert list(map(type, values)) == list(map(type, given))
