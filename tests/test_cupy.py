"""The CuPy backend. CuPy computes only on a GPU, so most of these need one."""

import os

import pytest
from helpers import need_installed

import gpupool


@pytest.fixture
def has_cupy():
    need_installed("cupy")


def test_gpu_memory_reaches_cupys_pool_as_a_percentage(eight_gpus, monkeypatch):
    monkeypatch.delenv("CUPY_GPU_MEMORY_LIMIT", raising=False)
    with gpupool.Pool(1, devices=[3], gpu_memory="2GiB") as capped, gpupool.Pool(1, devices=[3]) as free:
        assert capped.apply(os.getenv, ["CUPY_GPU_MEMORY_LIMIT"]) == "12.500000%"
        assert free.apply(os.getenv, ["CUPY_GPU_MEMORY_LIMIT"]) is None


def test_a_worker_that_only_imports_cupy_starts_no_cuda(script, has_cupy):
    script("""
        import cupy, gpupool
        from gpupool._devices.driver import cuda_started

        with gpupool.Pool(1, seed=1, gpu_memory=0.1) as pool:
            assert [pool.apply(cuda_started) for _ in range(2)] == [False, False]
        assert not cuda_started()
    """)


def test_cupys_errors_arrive_with_their_messages(script, has_cupy):
    script("""
        import cupy, gpupool

        def errors():
            return cupy.cuda.memory.OutOfMemoryError(1024, 2048, 4096), cupy.cuda.runtime.CUDARuntimeError(2)

        def fail(index):
            raise errors()[index]

        with gpupool.Pool(1, devices="cpu") as pool:
            caught = pool.map(fail, range(2), return_exceptions=True)
        assert [(type(e), str(e)) for e in caught] == [(type(e), str(e)) for e in errors()], caught
    """)


@pytest.mark.gpu
def test_arrays_cross_both_ways_and_to_a_worker_without_a_gpu(script, has_cupy):
    script("""
        import cupy, gpupool, numpy

        def facts(a):
            return a.dtype, a.shape, cupy.asnumpy(a).tobytes()

        big = cupy.asarray(numpy.arange(1 << 20, dtype="float32").reshape(1024, 1024))
        small = [numpy.arange(6).astype(t) for t in ("bool", "int8", "float16", "complex64")]
        arrays = [big, big.T, big[3:900:2, ::3], big[5, 5], big[:0], *map(cupy.asarray, small)]
        expected = list(map(facts, arrays))
        with gpupool.Pool(backend="cupy", devices=[0], workers_per_device=2) as pool:
            assert pool.map(facts, arrays) == expected
            returned = pool.map(lambda a: a, arrays)
            assert list(map(facts, returned)) == expected and all(type(a) is cupy.ndarray for a in returned)
            assert returned[1].flags.f_contiguous
            pool.apply(lambda a: a.fill(0), [big])
            assert facts(big) == expected[0]
            assert pool.apply(lambda: gpupool.current_device() == cupy.cuda.Device(0))
            shared = gpupool.share(big)
            assert pool.broadcast(lambda: float(shared.get()[1, 1])) == [1025, 1025]
        with gpupool.Pool(1, devices="cpu") as pool:
            on_cpu = pool.map(lambda a: (type(a), a.dtype, a.shape, a.tobytes()), arrays)
            assert on_cpu == [(numpy.ndarray, *each) for each in expected]
    """)


@pytest.mark.gpu
def test_streams_differ_between_workers_and_repeat_under_a_seed(script, has_cupy):
    script("""
        import cupy, gpupool

        def draw(_=None):
            return float(cupy.random.rand(2).get()[0])

        with gpupool.Pool(2, backend="cupy") as pool:
            assert len(set(pool.broadcast(draw))) == 2
        runs = []
        for workers in 1, 2:
            with gpupool.Pool(workers, backend="cupy", seed=5) as pool:
                runs.append(pool.map(draw, range(6)))
        assert runs[0] == runs[1] and len(set(runs[0])) == 6, runs
    """)


@pytest.mark.gpu
def test_running_out_of_memory_is_retried_and_a_spoiled_context_is_replaced(script, has_cupy):
    script("""
        import cupy, gpupool, os

        attempts = 0

        def allocate():
            global attempts
            attempts += 1
            cupy.empty(1 << 30 if attempts == 1 else 1 << 20, "uint8")
            return attempts

        def spoil():
            cupy.RawKernel('extern "C" __global__ void k() { __trap(); }', "k")((1,), (1,), ())

        with gpupool.Pool(backend="cupy", devices=[0], gpu_memory="256MiB", retries=1) as pool:
            pid = pool.apply(os.getpid)
            assert pool.apply(allocate) == 2 and pool.apply(os.getpid) == pid
            try:
                pool.apply(spoil)
            except gpupool.DeviceError:
                pass
            else:
                raise AssertionError("the fault went unnoticed")
            assert pool.apply(os.getpid) != pid and pool.apply(lambda: int(cupy.ones(4).sum())) == 4
    """)


@pytest.mark.gpu
def test_one_task_uses_cupy_torch_and_jax_on_one_gpu(script, has_cupy):
    script("""
        import cupy, gpupool, jax.numpy as jnp, torch

        def everything(array, tensor):
            total = array + cupy.from_dlpack(tensor)
            return total, torch.from_dlpack(total), jnp.asarray(total.get()) * 2

        with gpupool.Pool(backend="torch", devices=[0]) as pool:
            array, tensor, doubled = pool.apply(everything, [cupy.ones(3, "float32"), torch.ones(3, device="cuda")])
        assert type(array) is cupy.ndarray and tensor.is_cuda and doubled.device.platform == "gpu"
        assert array.tolist() == tensor.tolist() == [2, 2, 2] and doubled.tolist() == [4, 4, 4]
    """)
