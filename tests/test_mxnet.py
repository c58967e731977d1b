"""Real MXNet, on the CPU."""

import pytest
from helpers import need

import gpupool

mx = need("mxnet")
np = need("numpy")


@pytest.fixture
def pool():
    with gpupool.Pool(1, backend="mxnet") as pool:
        yield pool


def test_f4_children_seed_and_use_mxnet_after_the_parent_has():
    mx.nd.random.uniform(shape=(64, 64)).sum().wait_to_read()
    queue = gpupool.SimpleQueue()

    def child(seed):
        mx.random.seed(seed)
        queue.put((seed, mx.nd.random.uniform(shape=3, ctx=gpupool.current_device())))

    processes = [gpupool.Process(target=child, args=(seed,), backend="mxnet") for seed in (1, 2)]
    for process in processes:
        process.start()
    for seed, drawn in queue.get(), queue.get():
        mx.random.seed(seed)
        assert drawn.asnumpy().tolist() == mx.nd.random.uniform(shape=3).asnumpy().tolist()
    assert [process.join() or process.exitcode for process in processes] == [0, 0]


@pytest.mark.parametrize("threads", [1, 2])
def test_workers_draw_distinct_numbers_and_are_preloaded_only_with_one_thread(threads):
    def look():
        with open(f"/proc/{__import__('os').getppid()}/maps") as maps:
            return mx.nd.random.uniform().asscalar(), "libmxnet" in maps.read(), gpupool.current_device()

    with gpupool.Pool(2, backend="mxnet", threads=threads) as pool:
        one, other = pool.broadcast(look)
    assert one[0] != other[0]
    assert one[1:] == (threads == 1, mx.cpu())


def test_arrays_keep_their_values_slices_and_types(pool):
    for rows in 5, 100_000:
        for dtype in "float32", "float16", "int8", "uint8", "int64":
            array = mx.nd.array(np.arange(rows * 4).reshape(rows, 4) % 100, dtype=dtype)[2:]
            back = pool.apply(lambda a: a.__iadd__(1), (array,))
            assert (type(back), back.dtype) == (type(array), array.dtype)
            assert (back.asnumpy() == array.asnumpy() + 1).all()


def test_np_mode_is_carried_over(script):
    script("""
        import mxnet as mx, gpupool
        mx.npx.set_np()
        with gpupool.Pool(1) as pool:
            mode, scalar, empty = pool.apply(lambda a: (mx.npx.is_np_array(), a.sum(), a[:0]), (mx.np.ones((2, 3)),))
        assert (mode, type(scalar), scalar.shape, float(scalar), empty.shape) == (True, mx.np.ndarray, (), 6, (0, 3))
    """)


def test_a_hybridized_block_crosses_after_it_has_been_called(pool):
    net = mx.gluon.nn.HybridSequential()
    net.add(mx.gluon.nn.Dense(3), mx.gluon.nn.Dense(2))
    net.initialize()
    net.hybridize()
    expected = net(mx.nd.ones((1, 4))).asnumpy()
    assert (pool.apply(net, (mx.nd.ones((1, 4)),)).asnumpy() == expected).all()


def test_a_memory_cap_is_refused():
    with pytest.raises(ValueError, match="mxnet backend cannot cap"):
        gpupool.Pool(backend="mxnet", gpu_memory=0.5)


def test_too_new_a_numpy_gets_the_fix(script, tmp_path):
    (tmp_path / "numpy-2.1.0.dist-info").mkdir()
    (tmp_path / "numpy-2.1.0.dist-info" / "METADATA").write_text("Name: numpy\nVersion: 2.1.0\n")
    done = script("import gpupool; gpupool.Pool(backend='mxnet')", check=False)
    assert "pip install 'numpy<1.24'" in done.stderr


def test_the_unedited_gluon_loader_takes_lambdas_under_run(script):
    source = """
        import mxnet as mx
        data = mx.gluon.data.ArrayDataset(mx.nd.arange(12).reshape(6, 2)).transform(lambda row: row * 2)
        for _ in range(2):
            print([batch.sum().asscalar() for batch in mx.gluon.data.DataLoader(data, 2, num_workers=2)])
    """
    assert script(source, python_args=["-m", "gpupool", "run"]).stdout == "[12.0, 44.0, 76.0]\n" * 2
