"""The JAX backend. JAX never computes in pytest's own process, where it would start threads and warn at forks."""

import json
import os

import pytest
from helpers import need, need_installed

import gpupool
from gpupool_jax import JaxBackend


@pytest.fixture(autouse=True)
def has_jax():
    need_installed("jax")


def test_arrays_cross_both_ways_unchanged(script):
    script("""
        import gpupool, jax, jax.numpy as jnp, numpy as np

        def facts(a):
            return type(a), a.dtype, a.shape, a.weak_type, a.committed, np.asarray(a).tobytes()

        arrays = [jnp.arange(6).astype(t).reshape(2, 3) for t in ("float32", "bfloat16", "int8", "bool", "complex64")]
        arrays += [jnp.arange(1 << 20, dtype=t) for t in ("int32", "bfloat16")]
        arrays += [jnp.zeros((0, 3)), jnp.float32(2), jnp.asarray(1.5), jax.device_put(jnp.ones(3), jax.devices()[0])]
        assert arrays[-2].weak_type and arrays[-1].committed
        key = jax.random.key(7)
        with gpupool.Pool(1, backend="jax") as pool:
            assert pool.map(facts, arrays) == list(map(facts, arrays))
            assert list(map(facts, pool.map(lambda a: a, arrays))) == list(map(facts, arrays))

            kept = [pool.apply(lambda n: jnp.full(1 << 20, n, "int32"), [n]) for n in range(6)]
            assert [np.unique(a).tolist() for a in kept] == [[n] for n in range(6)]

            drawn, returned = pool.apply(lambda key: (jax.random.uniform(key), key), [key])
            assert drawn == jax.random.uniform(key) and returned.dtype == key.dtype and returned == key
            shared = gpupool.share({"w": jnp.arange(1 << 18) % 2})
            assert pool.apply(lambda: int(shared.get()["w"].sum())) == 1 << 17
            assert pool.apply(gpupool.current_device) == gpupool.current_device() == jax.devices()[0]

            def wide():
                jax.config.update("jax_enable_x64", True)
                return jnp.array([2**40 + 1])

            assert np.asarray(pool.apply(wide)).tolist() == [2**40 + 1]
            assert not jax.config.jax_enable_x64
    """)


def test_transformed_functions_run_after_the_parent_has_computed(script):
    done = script("""
        import gpupool, jax, jax.numpy as jnp

        weights = jnp.array([1.0, 2.0])

        @jax.jit
        def loss(x):
            return (weights * x * x).sum()

        assert loss(1.0) == 3
        with gpupool.Pool(2) as pool:
            assert pool.map(loss, [1.0, 2.0]) == [3, 12]
            assert pool.map(jax.grad(loss), [1.0, 2.0]) == [6, 12]
            assert pool.apply(lambda: jax.vmap(loss)(jnp.arange(3.0))).tolist() == [0, 3, 12]
    """)
    assert "fork" not in done.stderr


def test_settings_carry_over_but_not_the_platform(script):
    script("""
        import gpupool, jax, jax.numpy as jnp

        def settings():
            config = jax.config
            return str(jnp.ones(1).dtype), config.jax_default_matmul_precision, config.jax_platforms

        before = jax.config.jax_platforms
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_default_matmul_precision", "highest")
        with gpupool.Pool(1) as pool:
            assert pool.apply(settings) == ("float64", "highest", before)
        jax.config.update("jax_enable_x64", False)
        with gpupool.Pool(1) as pool:
            assert pool.apply(settings)[0] == "float32"
    """)


def test_a_sharded_array_arrives_whole(script):
    script("""
        import os, gpupool, jax, numpy as np

        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
        mesh = jax.sharding.Mesh(jax.devices("cpu"), "x")
        del os.environ["XLA_FLAGS"]  # so that the worker has one device
        array = jax.device_put(np.arange(8), jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x")))
        assert len(array.devices()) == 2
        with gpupool.Pool(1) as pool:
            assert pool.apply(lambda a: (a + 1).tolist(), [array]) == list(range(1, 9))
    """)


def test_threads_limits_xla(monkeypatch):
    def xla_threads():
        import contextlib
        import pathlib

        import jax.numpy

        before = set(pathlib.Path("/proc/self/task").glob("*/comm"))
        jax.numpy.ones(3).sum().item()
        names = []
        for path in set(pathlib.Path("/proc/self/task").glob("*/comm")) - before:
            with contextlib.suppress(OSError):  # the thread has ended
                names.append(path.read_text())
        return names

    for name in "OMP_NUM_THREADS", "MKL_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)
    started = {}
    for threads in 1, 5:
        with gpupool.Pool(1, preload="jax", devices="cpu", threads=threads) as pool:
            started[threads] = names = pool.apply(xla_threads)
        if any("XLA" in name for name in names):  # an old JAX does not name its threads
            assert sum("XLAEigen" in name for name in names) == threads
    assert len(started[5]) >= len(started[1]) + 4


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"processes": 3, "devices": [0, 1]}, [0.375, 0.75, 0.375]),
        ({"devices": [2], "workers_per_device": 3}, [0.25] * 3),
        ({"devices": [2], "gpu_memory": "2GiB"}, [0.125]),
        ({"devices": [2], "environ": {"XLA_PYTHON_CLIENT_MEM_FRACTION": 0.9}}, [0.9]),
    ],
)
def test_workers_on_one_gpu_share_out_its_memory(eight_gpus, monkeypatch, options, shares):
    for name in "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_PREALLOCATE":
        monkeypatch.delenv(name, raising=False)
    with gpupool.Pool(**options) as pool:
        seen = pool.broadcast(lambda: dict(os.environ))
    assert [float(variables["XLA_PYTHON_CLIENT_MEM_FRACTION"]) for variables in seen] == shares
    assert {variables["XLA_PYTHON_CLIENT_PREALLOCATE"] for variables in seen} == {"false"}


def test_the_users_other_spelling_of_the_fraction_is_left_alone(monkeypatch):
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.5")
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION" not in JaxBackend().environment(workers_on_gpu=2, memory_fraction=None)


def test_one_task_uses_jax_and_torch(script):
    need("torch")
    script("""
        import gpupool, jax, jax.numpy as jnp, torch

        jax.config.update("jax_enable_x64", True)
        torch.set_default_dtype(torch.float64)

        def both(array, tensor):
            return array + jnp.ones(2), tensor + torch.ones(2), torch.rand(1).item()

        with gpupool.Pool(2, backend="jax") as pool:
            results = pool.broadcast(both, [jnp.arange(2, dtype="int32"), torch.arange(2)])
        for array, tensor, _ in results:
            assert isinstance(array, jax.Array) and array.dtype == "float64" and array.tolist() == [1, 2]
            assert tensor.dtype == torch.float64 and tensor.tolist() == [1, 2]
        assert results[0][2] != results[1][2]
    """)


@pytest.fixture
def default_memory(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("XLA_PYTHON_CLIENT", "XLA_CLIENT"))]:
        monkeypatch.delenv(name)


@pytest.mark.gpu
def test_four_workers_fit_on_a_gpu_beside_a_parent_that_preallocated(script, default_memory):
    done = script("""
        import gpupool, jax, jax.numpy as jnp, json

        ones = jnp.ones((1024, 1024))

        def work(array):
            device = gpupool.current_device()
            assert array.devices() == {device} and device.platform == "gpu"
            return array * 2, device.memory_stats()["bytes_limit"]

        with gpupool.Pool(backend="jax", devices=[0], workers_per_device=4) as pool:
            results = pool.broadcast(work, [ones])
        assert all(array.devices() == ones.devices() and array.sum() == 2 << 20 for array, _ in results)
        with gpupool.Pool(1, backend="jax", devices="cpu") as pool:
            assert pool.apply(lambda a: [d.platform for d in a.devices()], [ones]) == ["cpu"]
        print(json.dumps([limit / gpupool.devices()[0].total_memory for _, limit in results]))
    """)
    assert json.loads(done.stdout) == pytest.approx([0.75 / 4] * 4, rel=0.05)


@pytest.mark.gpu
def test_gpu_memory_caps_a_worker_which_survives_running_out(script, default_memory):
    script("""
        import gpupool, jax.numpy as jnp, os
        from gpupool_jax import JaxBackend

        def allocate(size):
            return float(jnp.ones(size, "uint8").block_until_ready()[0])

        with gpupool.Pool(backend="jax", devices=[0], gpu_memory="512MiB") as pool:
            pid = pool.apply(os.getpid)
            (error,) = pool.map(allocate, [1 << 30], return_exceptions=True)
            assert JaxBackend().is_out_of_memory(error), error
            assert pool.apply(allocate, [1 << 20]) == 1 and pool.apply(os.getpid) == pid
    """)


@pytest.mark.gpu
def test_a_worker_that_only_imports_jax_starts_no_cuda(script):
    script("""
        import gpupool, jax
        from gpupool._devices.driver import cuda_started

        with gpupool.Pool(1, seed=1, gpu_memory=0.1) as pool:
            assert [pool.apply(cuda_started) for _ in range(2)] == [False, False]
        assert not cuda_started()
    """)
