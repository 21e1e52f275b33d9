"""Several devices in one call. `fake/control.hpp` says which of the fake's GPUs are peers."""

import ctypes
import itertools
from collections import Counter

import numpy as np
import pytest
from machine import DRIVER, GPU
from references import assert_same, random_array, reference_save_shards

import headrace as hr

FOUR = [f"cuda:{number}" for number in range(4)]
LISTS = [
    pytest.param(["host", "host"], id="host-twice"),
    pytest.param(["host", GPU, GPU], marks=pytest.mark.gpu, id="one-gpu"),
    pytest.param(FOUR, marks=pytest.mark.fake_gpu, id="four-gpus"),
]
COPY_ROUTES = ("local", "peer", "relayed")

MODEL = {
    "embed": random_array((700, 1001), seed=1),
    "layers.1.w": random_array((33, 7), "float16", seed=2),
    "layers.1.empty": random_array((0, 3)),
    "layers.10.w": random_array((5,), "uint8", seed=3),
    "head": random_array((), "float64", seed=4),
}
BYTES = sum(array.nbytes for array in MODEL.values())


@pytest.fixture
def model(folder):
    items = list(MODEL.items())
    return reference_save_shards([dict(items[:2]), dict(items[2:])], folder)


def assert_is_model(tensors, arrays=MODEL):
    assert tensors.keys() == arrays.keys()
    for name, array in arrays.items():
        assert_same(tensors[name].numpy(), array)


def routes_of(reports):
    """The bytes that were read, and those of copies by route."""
    routes = sum((Counter(report.routes) for report in reports), Counter())
    assert routes.total() == sum(report.bytes for report in reports)
    copies = {name: routes.pop(name) for name in COPY_ROUTES if name in routes}
    return routes.total(), copies


def fake_calls(name):
    control = (ctypes.c_void_p * 7).in_dll(DRIVER, "headrace_fake_control")
    return ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_char_p)(control[5])(name.encode())


@pytest.mark.parametrize("devices", LISTS)
def test_the_longest_key_of_a_map_wins(model, devices):
    first, second, last = devices[0], devices[1], devices[-1]
    with hr.record() as reports:
        tensors = hr.load(model, device={"": first, "layers": last, "layers.1": second})
    assert_is_model(tensors)
    assert {name: tensor.device for name, tensor in tensors.items()} == {
        "embed": first,
        "layers.1.w": second,
        "layers.1.empty": second,
        "layers.10.w": last,
        "head": first,
    }
    assert routes_of(reports) == (BYTES, {})


def test_a_map_may_name_a_module_that_stores_nothing(model):
    places = dict.fromkeys(["embed", "layers", "rotary", "head"], "cpu")
    assert_is_model(hr.load(model, device=places))


@pytest.mark.parametrize(
    ("device", "error", "words"),
    [
        ({"embed": "cpu", "layers": "cpu"}, hr.ArgumentError, "no place for 'head'"),
        ({"": "cpu", "layer": "cpu"}, hr.ArgumentError, "has 'layer', but no tensor"),
        ({"": "cpu", 3: "cpu"}, hr.ArgumentTypeError, "a key of the device map"),
        ({"": "disk"}, hr.ArgumentError, "disk"),
        ([], hr.ArgumentError, "empty"),
        (["cpu", "cuda:63"], hr.NoDeviceError, "GPU|CUDA|cuda"),
    ],
    ids=str,
)
def test_a_bad_map_or_list_is_refused(model, device, error, words):
    with pytest.raises(error, match=words):
        hr.load(model, device=device)


@pytest.mark.parametrize("devices", LISTS)
def test_one_read_feeds_every_replica(model, devices):
    with hr.record() as reports:
        replicas = hr.load(model, device=devices)
    for replica, device in zip(replicas, devices, strict=True):
        assert_is_model(replica)
        assert {tensor.device for tensor in replica.values()} == {device}
    read, copies = routes_of(reports)
    assert (read, sum(copies.values())) == (BYTES, (len(devices) - 1) * BYTES)


@pytest.mark.gpu
def test_copies_on_one_gpu_and_the_host_name_their_routes(model):
    with hr.record() as reports:
        hr.load(model, device=["cpu", GPU, GPU])
    assert routes_of(reports) == (BYTES, {"local": BYTES, "relayed": BYTES})


@pytest.mark.fake_gpu
def test_each_gpu_reads_a_share_and_sends_it_to_its_peer_directly(folder):
    direct, bounced = fake_calls("peer copy"), fake_calls("bounced copy")
    arrays = {name: random_array((1000,), seed=seed) for seed, name in enumerate("abcd")}
    engine = hr.Engine()
    with hr.record() as reports:
        replicas = hr.load(reference_save_shards([arrays], folder), device=FOUR, engine=engine)
    for replica in replicas:
        assert_is_model(replica, arrays)
    assert routes_of(reports) == (16000, {"peer": 16000, "relayed": 32000})
    assert {row.device: row.bytes for row in engine.counters()} == dict.fromkeys(FOUR, 4000)
    (report,) = reports
    assert sorted(note for note in report.notes if "cannot be peers" in note) == [
        f"copies between cuda:{one} and cuda:{other} went through the host: they cannot be peers"
        for one, other in ((0, 2), (0, 3), (1, 2))
    ]
    assert fake_calls("peer copy") > direct
    assert fake_calls("bounced copy") == bounced


@pytest.mark.parametrize("devices", LISTS)
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("index", [np.s_[:], np.s_[3:, 5:900:3], np.s_[::-1]], ids=str)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_copies_are_of_the_sliced_and_converted_values(folder, devices, order, index, dtype):
    array = np.random.default_rng(0).standard_normal((150, 1001), "float32")
    np.save(folder / "x.npy", np.asarray(array, order=order))
    engine = hr.Engine(threads=3, staging_limit="4MiB")  # Chunks of 128 KiB.
    for copy in hr.load(folder / "x.npy", device=devices, slices=index, dtype=dtype, engine=engine):
        assert_same(copy.numpy(), array[index].astype(dtype))


@pytest.mark.parametrize("devices", LISTS)
def test_a_list_of_destinations_is_filled_from_one_read(model, devices):
    into = [
        {name: hr.to_device(np.zeros_like(array), device) for name, array in MODEL.items()}
        for device in devices
    ]
    with hr.record() as reports:
        assert hr.load(model, into=into, device=devices) is into
    for tensors in into:
        assert_is_model(tensors)
    assert routes_of(reports)[0] == BYTES
    with pytest.raises(hr.ArgumentError, match="both fill"):
        hr.load(model, into=[into[0], into[0]])
    with pytest.raises(hr.ArgumentError, match="1 places"):
        hr.load(model, into=into, device=["cpu"])


@pytest.mark.gpu
def test_a_tie_across_devices_is_read_once_and_is_one_object_on_each(folder):
    tied = MODEL["embed"]
    hr.save({"a": tied, "b": tied, "c": tied}, folder / "m")
    with hr.record() as reports:
        tensors = hr.load(folder / "m", device={"a": "cpu", "": GPU})
    assert_is_model(tensors, dict.fromkeys("abc", tied))
    assert (tensors["a"].device, tensors["b"].device) == ("host", GPU)
    assert tensors["b"] is tensors["c"]
    assert routes_of(reports) == (tied.nbytes, {"relayed": tied.nbytes})


@pytest.mark.parametrize("devices", LISTS)
def test_damage_fails_a_load_with_copies(folder, devices):
    path = folder / "m.safetensors"
    hr.save({"w": MODEL["embed"]}, path)
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)
    with pytest.raises(hr.ChecksumError, match="'w'"):
        hr.load(path, device=devices)


@pytest.mark.real_gpu("torch")
def test_pytorch_gets_a_map_and_replicas(model):
    split, whole, again = hr.load(
        model, device=[{"embed": "cpu", "": GPU}, GPU, GPU], framework="torch"
    )
    assert [split[name].is_cuda for name in ("embed", "head")] == [False, True]
    for tensors in (split, whole, again):
        for name, array in MODEL.items():
            assert_same(tensors[name].cpu().numpy(), array)


@pytest.mark.parametrize("devices", LISTS)
def test_chunks_go_to_the_devices_in_turn(folder, devices):
    array = random_array((205, 256))
    np.save(folder / "x.npy", array)
    seen = []
    with hr.Writer(folder / "y.npy") as out:
        for rows, chunk in hr.chunks(folder / "x.npy", size="10k", device=devices, with_rows=True):
            assert_same(chunk.numpy(), array[rows])
            seen.append((rows.start, chunk.device))
            out.append(chunk)
    assert_same(np.load(folder / "y.npy"), array)
    assert seen == list(zip(range(0, 205, 10), itertools.cycle(devices)))
    with pytest.raises(hr.ArgumentError, match="one stream for each"):
        hr.chunks(folder / "x.npy", device=devices, stream=0)


@pytest.mark.real_gpu("torch")
def test_chunks_on_two_streams_of_one_gpu_outlive_their_queued_work(folder):
    import torch

    array = np.arange(64 << 16, dtype="int32").reshape(64, -1)
    np.save(folder / "x.npy", array)
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    options = {"device": [GPU, GPU], "stream": streams, "framework": "torch"}
    sums = []
    for chunk, stream in zip(
        hr.chunks(folder / "x.npy", size="1MiB", **options), itertools.cycle(streams)
    ):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10_000_000)
            sums.append(chunk.sum(1))
    torch.cuda.synchronize()
    assert torch.cat(sums).tolist() == array.sum(1).tolist()


def whole_numbers(shape, order="C"):
    """Their products are exact."""
    return np.asarray(np.random.default_rng(shape).integers(-4, 5, shape), "float32", order=order)


@pytest.mark.parametrize("devices", LISTS)
@pytest.mark.parametrize(
    "shapes",
    [
        ((141, 70), (70, 45)),
        ((45, 70), (70, 141)),
        ((141, 70), (70,)),
        ((70,), (70, 141)),
        ((50, 1), (1, 9)),
        ((3, 70), (70, 2)),
        ((70,), (70,)),
    ],
    ids=str,
)
def test_each_device_computes_a_band(folder, devices, shapes):
    options = {"device": devices, "memory_limit": "128KiB"}
    for orders in itertools.product("CF", repeat=2):
        a, b = map(whole_numbers, shapes, orders)
        np.save(folder / "a.npy", a)
        np.save(folder / "b.npy", b)
        report = hr.matmul(folder / "a.npy", folder / "b.npy", folder / "c.npy", **options)
        assert np.array_equal(np.load(folder / "c.npy"), a @ b)
        assert (report.target, report.written_bytes) == (devices[0], (a @ b).nbytes)
        assert sum(report.routes.values()) == report.read_bytes + report.written_bytes

        out = np.full(np.shape(a @ b), np.nan, "float32", orders[0])
        hr.matmul(a, b, out, **options)
        assert np.array_equal(out, a @ b)
    on_last = [hr.to_device(np.ascontiguousarray(it), devices[-1]) for it in (a, b)]
    assert np.array_equal(hr.matmul(*on_last, **options).numpy(), a @ b)


@pytest.mark.parametrize("devices", LISTS)
def test_devices_that_compute_in_other_types_share_a_half_precision_product(devices):
    a, b = (whole_numbers(shape).astype("float16") for shape in ((45, 70), (70, 141)))
    out = hr.matmul(*(hr.to_device(it, devices[-1]) for it in (a, b)), device=devices)
    assert_same(out.numpy(), a @ b)


@pytest.mark.fake_gpu
def test_only_the_smaller_input_is_read_by_every_gpu(folder):
    a, b = whole_numbers((400, 64)), whole_numbers((64, 32))
    report = hr.matmul(a, b, folder / "c.npy", device=FOUR)
    assert report.read_bytes == a.nbytes + 4 * b.nbytes


@pytest.mark.fake_gpu
def test_a_product_takes_arrays_of_a_peer_directly():
    a, b = whole_numbers((40, 64)), whole_numbers((64, 32))
    on_gpu = [hr.to_device(it, "cuda:1") for it in (a, b)]
    bounced = fake_calls("bounced copy")
    for device, is_peer in (("cuda:0", True), ("cuda:2", False)):
        out = hr.to_device(np.zeros((40, 32), "float32"), "cuda:1")
        report = hr.matmul(*on_gpu, out, device=device)
        assert np.array_equal(out.numpy(), a @ b)
        assert report.routes.get("peer", 0) == is_peer * (a.nbytes + b.nbytes + out.nbytes)
        assert any("cannot be peers" in note for note in report.notes) != is_peer
    assert fake_calls("bounced copy") == bounced
