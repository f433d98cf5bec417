"""GGUF's types against `gguf`'s own code, on random bytes; and a type of a user's."""

import pytest
import torch

from fuselet.formats import Blocks, Groups, bit_fields, ggml, read
from fuselet.formats.blocks import TYPES
from fuselet.nn.packed import repack
from fuselet.ops.packed.layout import deinterleave

SHAPE = 35, 512


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", [name for name, kind in TYPES.items() if kind.__module__ == ggml.__name__])
def test_values_are_ggufs_and_the_bytes_come_back(name, device):
    gguf, format = pytest.importorskip("gguf"), TYPES[name]()
    data = torch.randint(256, format.specs(SHAPE)["weight"].shape, dtype=torch.uint8)
    data[0, 0], data[1, 0], data[2, 0] = 0, 1, 255  # MXFP4's extreme exponents
    weight = repack(format, {"weight": data}, SHAPE, torch.float32, device)
    expected = torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[name]))
    torch.testing.assert_close(weight.dequantize().cpu(), expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(format.pack(deinterleave(weight.packing, SHAPE[0]))["weight"].cpu(), data)


@pytest.fixture
def _own_types(monkeypatch):
    monkeypatch.setattr("fuselet.formats.blocks.TYPES", {})


@pytest.mark.usefixtures("_own_types")
@pytest.mark.parametrize("bits", [1, 7])
def test_codes_may_have_any_number_of_bits(bits):
    class Own(Blocks):
        weights, nbytes = 32, 34

        def decode(self, blocks):
            return Groups(blocks[:, 2:] >> 8 - bits, bits, read(blocks[:, :2]), zero=1)

    data = torch.randint(256, (3, 34), dtype=torch.uint8)
    data[:, :2] = torch.ones(1).half().view(torch.uint8)
    weight = repack(Own(), {"weight": data}, (3, 32), torch.bfloat16, "cpu")
    x, levels = torch.eye(32).bfloat16(), (data[:, 2:] >> 8 - bits).bfloat16() - 1
    assert torch.equal(torch.nn.functional.linear(x, weight), levels.T)
    with pytest.raises(TypeError, match="Own: `decode` does more than move bits, so it needs an `encode`"):
        Own().pack(deinterleave(weight.packing, 3))


@pytest.mark.usefixtures("_own_types")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bits": 9}, "bits must be from 1 to 8"),
        ({"bits": 2}, "codes must fit their bits"),
        ({"table": (1, 2, 3)}, "an entry for each code"),
        ({"scales": torch.ones(1, 5)}, "the groups must divide K"),
        ({"scales": torch.ones(1, 1).double()}, "scales and mins must be one of"),
        ({"mins": torch.ones(1, 2)}, "must have the scales' shape"),
    ],
)
def test_a_wrong_decode_is_told_why(change, message):
    class Own(Blocks):
        weights, nbytes = 32, 18

        def decode(self, blocks):
            return Groups(bit_fields(blocks[:, 2:], 4), 4, read(blocks[:, :2]))._replace(**change)

    with pytest.raises(ValueError, match=message):
        repack(Own(), {"weight": torch.full((1, 18), 99, dtype=torch.uint8)}, (1, 32), torch.float16, "cpu")
