"""A service under each framework. Every test runs on a GPU if there is one, and on the CPU if not."""

import os

import numpy
import pytest
from helpers import need, need_installed

import gpupool

HAS_GPU = bool(gpupool.devices())
ROWS = numpy.arange(24, dtype="f4").reshape(8, 3)


def test_a_torch_model_runs_on_the_device_in_inference_mode():
    torch = need("torch")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2), torch.nn.Dropout())

        def forward(self, x):
            y = self.layers(x)
            facts = [(x.device.type, y.requires_grad)] * len(x)
            return {
                "y": y,
                "best": y.max(1),
                "half": x.bfloat16(),
                "facts": facts,
                "ragged": [[r] for r in y],
                "no": None,
            }

    model = Model()
    with gpupool.Service(model, backend="torch", max_batch=4) as service:
        for _ in range(2):
            expected = model.eval().layers(torch.from_numpy(ROWS)).detach()
            for items, kind in (ROWS, numpy.ndarray), (torch.from_numpy(ROWS), torch.Tensor):
                for result, row, y in zip(service.map([*items] * 4), [*ROWS] * 4, [*expected] * 4, strict=True):
                    assert type(result["y"]) is type(result["ragged"][0]) is type(result["half"]) is kind
                    assert torch.allclose(torch.as_tensor(result["y"]), y, atol=1e-2)
                    assert result["best"].indices == y.argmax() and result["half"].tolist() == row.tolist()
                    assert result["half"].dtype == (torch.bfloat16 if kind is torch.Tensor else numpy.float32)
                    assert result["facts"] == ("cuda" if HAS_GPU else "cpu", False) and result["no"] is None
            torch.nn.init.normal_(model.layers[0].weight)
            service.update(model.train().forward)


def test_collate_under_torch_and_tensors_with_no_backend():
    torch = need("torch")

    def collate(items):
        return {"ids": torch.nn.utils.rnn.pad_sequence([torch.as_tensor(item) for item in items], batch_first=True)}

    def count(batch):
        return batch["ids"].sum(1), [batch["ids"].is_cuda] * len(batch["ids"])

    with gpupool.Service(count, backend="torch", collate=collate, max_batch=3, max_wait=300) as service:
        results = service.map([[1], torch.tensor([1, 2]), numpy.array([1, 2, 3])])
        assert results == [(1, HAS_GPU), (3, HAS_GPU), (6, HAS_GPU)]
        assert [type(total) for total, _ in results] == [numpy.int64, torch.Tensor, numpy.int64]
    with gpupool.Service(lambda batch: (batch[0].neg(), batch[1].astype("i1"), batch[0].numpy())) as service:
        results = service((torch.arange(6.0)[::2], numpy.ones(2)))
        assert [type(result) for result in results] == [torch.Tensor, numpy.ndarray, numpy.ndarray]
        assert results[0].tolist() == [0, -2, -4]


def test_a_caller_neither_imports_the_framework_nor_starts_cuda(script):
    need_installed("torch")
    source = """
        import gpupool, numpy, sys
        from gpupool._devices.driver import cuda_started

        with gpupool.Service(lambda batch: batch.bfloat16().max(1), backend="torch") as service:
            best = service(numpy.array([1.5, -2]))
        assert (best.values, best.indices, best.values.dtype) == (1.5, 0, "float32")
        assert "torch" not in sys.modules and not cuda_started()
    """
    script(source)


def test_jax_compiles_for_few_sizes(script):
    need_installed("equinox")
    source = """
        import equinox, gpupool, jax, numpy

        jax.config.update("jax_platforms", "cpu")

        class Model(equinox.Module):
            scale: jax.Array
            dropout: equinox.nn.Dropout

            def __call__(self, x):
                return self.dropout(x * self.scale), [(len(x), x.device.platform)] * len(x)

        platform = "gpu" if gpupool.devices() else "cpu"
        model = Model(jax.device_put(numpy.float32(2), jax.devices("cpu")[0]), equinox.nn.Dropout())
        with gpupool.Service(model, backend="jax", max_batch=6, max_wait=0.5) as service:
            service.wait_ready()
            for count, padded in (1, 1), (3, 4), (5, 6):
                assert service.map(range(count)) == [(2 * n, (padded, platform)) for n in range(count)]
            result = service(jax.numpy.ones(2, "bfloat16"))[0]
            assert isinstance(result, jax.Array) and result.tolist() == [2, 2]
            assert type(service(numpy.ones(2))[0]) is numpy.ndarray
            assert type(service.submit(1 << 40).exception()) is OverflowError
    """
    script(source, env={"JAX_PLATFORMS": "cuda,cpu" if HAS_GPU else "cpu"})


def test_an_mxnet_block():
    mxnet = need("mxnet")
    block = mxnet.gluon.nn.HybridSequential()
    block.add(mxnet.gluon.nn.Dense(2), mxnet.gluon.nn.Dropout(0.5))
    block.initialize()
    block.hybridize()
    expected = block(mxnet.nd.array(ROWS)).asnumpy()
    with gpupool.Service(block, backend="mxnet") as service:
        assert numpy.allclose(service.map(ROWS), expected, atol=1e-5)
        assert numpy.allclose(service(mxnet.nd.array(ROWS)[3]).asnumpy(), expected[3], atol=1e-5)
        service.update(lambda batch: batch.sum(1))
        assert service(mxnet.nd.ones(3)) == 3


@pytest.mark.gpu
def test_cupy():
    cupy = need("cupy")
    with gpupool.Service(
        lambda batch: (batch * 2, [type(batch) is cupy.ndarray] * len(batch)), backend="cupy"
    ) as service:
        doubled, was_cupy = zip(*service.map(ROWS), strict=True)
        assert all(was_cupy) and type(doubled[0]) is numpy.ndarray and numpy.array_equal(doubled, ROWS * 2)
        assert service(cupy.ones(2))[0].tolist() == [2, 2]


@pytest.mark.gpu
def test_a_device_side_assert_fails_only_its_item():
    torch = need("torch")
    table = torch.nn.Embedding(10, 2)
    with gpupool.Service(table, backend="torch", max_batch=4) as service:
        results = service.map([1, 2, 3, 4, 5, 99, 6, 7, 8, 9], return_exceptions=True)
        assert "device-side assert" in str(results.pop(5))
        assert numpy.array_equal(results, table.weight.detach()[1:])
        assert service.status().workers[0].restarts == 2


@pytest.mark.gpu
def test_batches_shrink_when_the_gpu_is_full():
    torch = need("torch")

    def func(batch):
        torch.empty(len(batch), 200 << 20, dtype=torch.uint8, device=batch.device)
        return batch, [(len(batch), os.getpid())] * len(batch)

    with gpupool.Service(func, backend="torch", gpu_memory="1GiB", max_batch=16, max_wait=0.1) as service:
        items, facts = zip(*service.map(range(64)), strict=True)
    assert items == tuple(range(64)) and max(facts)[0] == 4 and len({pid for _, pid in facts}) == 1


def test_a_caller_that_sent_a_list_of_tensors_gets_tensors():
    torch = need("torch")
    with gpupool.Service(lambda batch: [sum(frames) for frames in batch], backend="torch") as service:
        result = service([torch.ones(2), torch.ones(2)])
        assert type(result) is torch.Tensor and result.tolist() == [2, 2]
        with pytest.raises(TypeError, match=r"not OrderedDict\. Pass the model itself"):
            service.update(torch.nn.Linear(1, 1).state_dict())


def test_a_result_that_its_caller_cannot_hold_fails_alone(script):
    need("torch")
    # In a process of its own, since NumPy can hold float8 once JAX has been imported.
    source = """
        import gpupool, numpy, torch
        def narrow(x): return x.to(torch.float8_e4m3fn) if x.shape[1] == 3 else x
        with gpupool.Service(narrow, backend="torch") as service:
            bad, good = service.map([numpy.ones(3, "f4"), numpy.ones(2, "f4")], return_exceptions=True)
        print(type(bad).__name__, "Cast it first" in str(bad), good.tolist())
    """
    assert script(source).stdout == "SerializationError True [1.0, 1.0]\n"


def test_a_numpy_caller_gets_numpy_arrays_in_each_items_named_tuple():
    need("torch")
    with gpupool.Service(lambda batch: [item.max(0) for item in batch], backend="torch") as service:
        result = service(numpy.array([1.0, 3.0, 2.0]))
    assert (type(result.values), result.values, result.indices) == (numpy.float64, 3, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("func", ["model", "lambda batch: model(batch)"])
def test_updates_follow_a_model_that_learns_on_the_gpu(script, func):
    need("torch")
    source = f"""
        import gpupool, os, signal, torch

        class Model(torch.nn.Linear):
            def forward(self, batch):
                return super().forward(batch)[:, 0], [torch.cuda.memory_allocated() >> 20] * len(batch)

        model, item, used = Model(4096, 4096, bias=False).cuda(), torch.ones(4096), []
        torch.nn.init.zeros_(model.weight)
        with gpupool.Service({func}, backend="torch") as service:
            for step in range(1, 9):
                model.weight.data += 1
                service.update({func})
                model.weight.data += 0.5  # which the snapshot must not see
                if step == 8:
                    os.kill(service.status().workers[0].pid, signal.SIGKILL)
                total, megabytes = service(item)
                assert total == 4096 * step, (step, total)
                model.weight.data -= 0.5
                used.append(megabytes)
        assert 64 <= min(used) <= max(used) < 128, used
    """
    assert "gpupool" not in script(source).stderr


@pytest.mark.gpu
def test_a_change_to_a_modules_cuda_model_is_noticed(script, tmp_path):
    need("torch")
    (tmp_path / "models.py").write_text(
        "import torch\nnet = torch.nn.Linear(512, 512).cuda()\ndef predict(batch): return net(batch)"
    )
    source = """
        import gpupool, models, pytest
        with gpupool.Service(models.predict, backend="torch") as service:
            service.update(models.predict)
            models.net.weight.data += 1
            with pytest.warns(RuntimeWarning, match="'models.net' has changed"):
                service.update(models.predict)
    """
    assert "has changed" not in script(source).stderr


def test_a_wrapped_torch_model_is_in_inference_mode_too(script):
    need("torch")
    source = """
        import functools, gpupool, torch

        class Policy(torch.nn.Dropout):
            def act(self, batch):
                return self(batch)

        wrappers = functools.partial(torch.compile, backend="eager"), torch.no_grad(), functools.partial
        with gpupool.Service(abs, backend="torch") as service:
            for wrap in *wrappers, lambda func: torch.no_grad()(functools.partial(func)):
                for func in Policy(1.0), Policy(1.0).act:
                    service.update(wrap(func))
                    assert service(torch.ones(2)).tolist() == [1, 1], (wrap, func)
            looped = [Policy(1.0)]
            looped.append(looped)
            for models in looped, (Policy(1.0),), {0: Policy(1.0).act}:
                service.update(functools.partial(lambda models, batch: models[0](batch), models))
                assert service(torch.ones(2)).tolist() == [1, 1], models
            weight = torch.ones(1, 2, device="cuda" if gpupool.devices() else "cpu")
            parts = [torch.nn.Linear(2, 1, bias=False, device="meta"), {"weight": weight}]
            service.update(functools.partial(lambda parts, batch: torch.func.functional_call(*parts, batch), parts))
            assert service(torch.ones(2)).tolist() == [2]
    """
    script(source)


def test_torchscript_is_refused_with_its_own_advice(script):
    need("torch")
    source = """
        import gpupool, pytest, torch
        model = torch.jit.script(torch.nn.Linear(1, 1))
        for func in model, model.forward, torch.jit.trace(torch.neg, torch.ones(1)):
            with pytest.raises(gpupool.SerializationError, match="Send the original and script it there"):
                gpupool.Service(func)
    """
    script(source)


def test_a_wrapped_equinox_model_is_in_inference_mode_or_draws_a_warning(script):
    need_installed("equinox")
    source = """
        import equinox as eqx, functools, gpupool, jax, numpy, sys

        jax.config.update("jax_platforms", "cpu")

        class Model(eqx.Module):
            dropout: eqx.nn.Dropout
            scale: jax.Array

            def __call__(self, x):
                return self.dropout(x * self.scale, key=jax.random.key(0))

        def apply(model, batch):
            return model(batch)

        model, jit, vmap = Model(eqx.nn.Dropout(), jax.numpy.ones(())), eqx.filter_jit, eqx.filter_vmap
        funcs = jit(model), jit(vmap(model)), vmap(jit(model)), jit(jit(model)), jit(model.__call__)
        partials = functools.partial(jit(apply), model), jax.tree_util.Partial(apply, model)
        partials += (functools.partial(lambda a, b, x: eqx.combine(a, b)(x), *eqx.partition(model, eqx.is_array)),)
        partials += tuple(map(jax.tree_util.Partial, (model, model.__call__, jit(model), partials[0])))
        with gpupool.Service(abs, backend="jax") as service:
            for func in *funcs, *partials, jit(partials[2]), jax.jit(jax.vmap(eqx.nn.inference_mode(model))):
                service.update(func)
                assert service(numpy.ones(8)).tolist() == [1] * 8, func
            class Doubling(jax.tree_util.Partial):
                def __call__(self, batch):
                    return 2 * super().__call__(batch)
            service.update(Doubling(abs))
            assert service(numpy.ones(1)).tolist() == [2]
            print("now", file=sys.stderr, flush=True)
            for func in jax.vmap(model), jax.vmap(model.__call__), jax.jit(model.__call__), jax.jit(jax.vmap(model)):
                service.update(func)
    """
    before, _, after = script(source, env={"PYTHONWARNINGS": "always::RuntimeWarning"}).stderr.partition("now\n")
    assert "training mode" not in before and after.count("training mode") == 4


def test_a_model_with_a_librarys_activations_is_compiled_once(script):
    need_installed("equinox")
    script("""
        import equinox as eqx, gpupool, jax, numpy

        jax.config.update("jax_platforms", "cpu")
        traces = []

        @eqx.filter_jit
        def run(model):
            traces.append(1)
            return model(numpy.ones(2, "float32"))

        def count(model):
            run(model)
            return len(traces)

        keys = jax.random.split(jax.random.key(0), 3)
        with gpupool.Pool(1, devices="cpu") as pool:
            for expected, options in enumerate([{}, {"activation": jax.nn.silu}], 1):
                models = [eqx.nn.MLP(2, 1, 2, 1, key=key, **options) for key in keys]
                assert [pool.apply(count, [model]) for model in models] == [expected] * 3
    """)


def test_the_dicts_of_a_jax_model_keep_their_order(script):
    need_installed("equinox")
    source = """
        import equinox as eqx, functools, gpupool, jax

        jax.config.update("jax_platforms", "cpu")

        def describe(layers, batch):
            return [[(name, getattr(layer, "inference", None)) for name, layer in layers.items()]] * len(batch)

        class Model(eqx.Module):
            layers: dict

            def __call__(self, batch):
                return describe(self.layers, batch)

        layers = {"b": eqx.nn.Dropout(), "a": jax.numpy.ones(1)}
        with gpupool.Service(abs, backend="jax") as service:
            for func in Model(layers), functools.partial(describe, layers), jax.tree_util.Partial(describe, layers):
                service.update(func)
                assert service(0) == [("b", True), ("a", None)], func
            service.update(functools.partial(describe, {None: 0, 1: layers["b"]}))  # keys that cannot be sorted
            assert service(0) == [(None, None), (1, True)]
    """
    script(source)


def test_jax_keys_are_batched_and_split_as_arrays(script):
    need_installed("jax")
    source = """
        import gpupool, jax

        jax.config.update("jax_platforms", "cpu")

        def advance(key):
            return jax.numpy.stack([key] * 3), jax.random.key_data(key)

        with gpupool.Service(jax.vmap(advance), backend="jax") as service:
            for impl in "threefry2x32", "rbg", "unsafe_rbg":
                keys = list(jax.random.split(jax.random.key(0, impl=impl), 3))
                for key, (new, data) in zip(keys, service.map(keys), strict=True):
                    assert (new == advance(key)[0]).all() and (data == advance(key)[1]).all()
            service.update(jax.vmap(jax.random.key))
            assert service(7).tolist() == jax.random.key_data(jax.random.key(7)).tolist()
    """
    script(source)
