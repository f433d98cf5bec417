"""CUDA launches against a stand-in for the driver, so that they are tested where there is no GPU."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_void_p
from types import SimpleNamespace

import pytest
import torch

from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Symbol
from fuselet.loops.plan import Kernel, Launch, Plan
from fuselet.runtime import kernels, launching, private
from fuselet.runtime.region import Region
from fuselet.targets.cuda import driver, loading, occupancy
from marks import needs_cuda

CONTEXT, FUNCTION, STREAM = 0x7F00_0000_1000, 0x7F00_0000_2000, 0x7F00_0000_3000


class Attribute(ctypes.Structure):
    _fields_ = [("id", c_int), ("pad", c_int), ("value", c_int * 16)]


class Config(ctypes.Structure):
    _fields_ = [("shape", c_uint * 7), ("stream", c_void_p), ("attrs", POINTER(Attribute)), ("count", c_uint)]


class StandIn:
    def __init__(self, early):
        self.contexts, self.launches, self.status = [None], [], 0
        word = POINTER(c_void_p)
        self.cuCtxGetCurrent = CFUNCTYPE(c_int, word)(lambda out: self.answer(out, self.contexts[-1]))
        self.cuCtxPushCurrent_v2 = CFUNCTYPE(c_int, c_void_p)(lambda new: self.contexts.append(new) or 0)
        self.cuCtxPopCurrent_v2 = CFUNCTYPE(c_int, word)(lambda out: self.answer(out, self.contexts.pop()))
        self.cuLaunchKernel = CFUNCTYPE(c_int, c_void_p, *[c_uint] * 7, c_void_p, c_void_p, word)(self.launch)
        self.cuLaunchKernelEx = CFUNCTYPE(c_int, *[c_void_p] * 3, word)(self.launch_early)
        self.features, self.attributes = {"early_start"} if early else set(), []
        text = CFUNCTYPE(c_int, c_int, POINTER(c_char_p))(lambda _, out: self.answer(out, b"refused"))
        self.cuGetErrorName = self.cuGetErrorString = text

    def answer(self, out, value):
        out[0] = value
        return 0

    def launch(self, *arguments):
        buffer_tag, buffer, size_tag, size, end = arguments[-1][:5]
        params = (ctypes.c_int64 * (ctypes.c_size_t.from_address(size).value // 8)).from_address(buffer)
        self.launches.append((self.contexts[-1], *arguments[:-1], (buffer_tag, size_tag, end), list(params)))
        return self.status

    def launch_early(self, config, function, *params):
        config = Config.from_address(config)
        self.attributes += [(each.id, each.value[0]) for each in config.attrs[: config.count]]
        return self.launch(function, *config.shape, config.stream, *params)


@pytest.fixture(params=[False, True], ids=["in_turn", "early"])
def stand_in(monkeypatch, request):
    library, functions = StandIn(request.param), list(launching.cuda_functions)
    real = kernels.target_for
    monkeypatch.setattr(
        kernels, "target_for", lambda device: library if device.type == "cuda" else real(device)
    )
    monkeypatch.setattr(driver, "library", lambda: library)
    monkeypatch.setattr(driver, "primary_context", lambda index: CONTEXT)
    monkeypatch.setattr(private, "current_stream", lambda index: STREAM + index)
    monkeypatch.setattr(private, "allocator", private.public_allocator)
    monkeypatch.setattr(private, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    yield library
    launching.cuda_functions[:] = functions


@pytest.fixture
def launch(build, stand_in):
    blocks = Symbol("blocks")
    plan = Plan(Shapes())
    plan.launches.append(Launch(Kernel("kernel", (), None), [-blocks.size, 2.0], blocks.size, 128))
    region = Region([blocks.size], [], torch.device("cuda", 1), lambda hints: (plan, [FUNCTION]), "")
    run = build(lambda b, count: (b.bind_int(count, blocks), b.region(region), None)[-1])
    run(0)
    return run


@pytest.mark.parametrize("current", [None, CONTEXT, CONTEXT + 64])
def test_a_launch_is_in_the_devices_context_and_restores_the_callers(launch, stand_in, current):
    stand_in.contexts = [current]
    launch(3)
    shape = 3, 1, 1, 128, 1, 1, 0
    assert stand_in.launches == [(CONTEXT, FUNCTION, *shape, STREAM + 1, None, (1, 2, None), [-3, 2**62])]
    assert stand_in.contexts == [current]
    assert stand_in.attributes == [(6, 1)] * len(stand_in.features)


def test_a_refused_launch_raises(launch, stand_in):
    stand_in.status = 701
    with pytest.raises(driver.DriverError, match=r"cuLaunchKernel\w* failed with CUDA error refused"):
        launch(3)
    assert stand_in.contexts == [None]


@pytest.mark.parametrize("refusals", [1, 2])
def test_a_full_device_is_emptied_once_and_then_gives_torchs_error(stand_in, monkeypatch, refusals):
    statuses, emptied = [0, *[2] * refusals], []
    machine = SimpleNamespace(
        identity=f"full {refusals} {stand_in.features}",
        compile=lambda module: b"cubin",
        load=lambda code, name: driver.check(statuses.pop(), "cuModuleLoadData") or FUNCTION,
    )
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    if refusals == 2:
        with pytest.raises(torch.OutOfMemoryError, match="cuModuleLoadData"):
            kernels.build(Kernel("kernel", (), object), machine)
    assert kernels.build(Kernel("kernel", (), object), machine) == (FUNCTION, True)
    assert emptied == [True]


def test_a_grid_is_never_cut_short(launch, stand_in):
    with pytest.raises(OverflowError):
        launch(2**32 + 1)
    assert stand_in.launches == []


@pytest.mark.parametrize(
    ("capability", "version", "architecture", "ptx"),
    [
        (70, 11080, "sm_70", "7.8"),
        (87, 11030, "sm_86", "7.1"),
        (87, 11040, "sm_86", "7.4"),
        (90, 12040, "sm_90", "8.1"),
        (103, 13000, "sm_100", "8.6"),
        (150, 15000, "sm_120", "8.7"),
    ],
)
def test_the_ptx_suits_the_card_and_its_driver(monkeypatch, capability, version, architecture, ptx):
    monkeypatch.setattr(driver, "version", lambda: version)
    monkeypatch.setattr(occupancy, "fits_cluster", lambda index, blocks: capability != 103)
    machine = loading.CudaLoader(capability, 0)
    lines = machine.assembly("define ptx_kernel void @kernel() {\n ret void\n}").splitlines()
    assert {f".version {ptx}", f".target {architecture}"} <= set(lines)
    assert ("large_parameters" in machine.features) == (version >= 12010)
    assert ("early_start" in machine.features) == (capability >= 90)
    assert ("load_hints" in machine.features) == (version >= 11040)
    assert ("clusters" in machine.features) == (capability in (90, 150))


@pytest.mark.cuda
@needs_cuda
def test_the_driver_says_how_large_a_cluster_may_be():
    if driver.capability(0) < 90:
        pytest.skip("no clusters")
    assert 1 <= occupancy.largest_cluster(0, 8) <= 8
    assert occupancy.fits_cluster(0, 8) == (occupancy.largest_cluster(0, 8) == 8)


def test_an_old_card_is_refused():
    with pytest.raises(ValueError, match="sm_61 but must be sm_70 or newer"):
        loading.CudaLoader(61)
