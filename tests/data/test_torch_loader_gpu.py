"""Three failures from the field, on a real GPU. Each script first shows the stock loader failing."""

import re
import textwrap

import pytest
from helpers import need

need("torch")
pytestmark = pytest.mark.gpu

FORK_FAILURE = re.compile(r"stock fork: .*(initialization error|re-initialize CUDA)")
PRELUDE = """
import warnings, torch, gpupool
from gpupool.data.torch import DataLoader

gpupool.start(backend="torch")

def control(name, dataset, **arguments):
    try:
        list(torch.utils.data.DataLoader(dataset, 4, num_workers=1, timeout=30, **arguments))
    except Exception as error:
        print(f"stock {name}:", *str(error).split())
    else:
        print(f"stock {name}: worked")
"""


def run(script, source, *args):
    done = script(PRELUDE + textwrap.dedent(source), *args)
    assert "leaked" not in done.stderr
    return done.stdout


def test_f1_a_dataset_preprocesses_with_a_cuda_model(script):
    output = run(script, """
        class Features(torch.utils.data.Dataset):
            def __init__(self):
                self.model = torch.nn.Linear(8, 20_000).cuda()
            def __len__(self):
                return 12
            def __getitem__(self, index):
                with torch.no_grad():
                    features = self.model(torch.full((8,), index / 12, device="cuda"))
                return features, features.cpu()

        dataset = Features()
        expected = torch.stack([dataset[index][1] for index in range(12)])
        control("fork", dataset, multiprocessing_context="fork")
        for options in {}, {"devices": [0], "backend": "torch", "pin_memory": True}:
            batches = list(DataLoader(dataset, 4, num_workers=2, **options))
            assert all(on_gpu.is_cuda and on_host.is_pinned() == bool(options) for on_gpu, on_host in batches)
            for column in zip(*batches):
                torch.testing.assert_close(torch.cat(column).cpu(), expected, atol=1e-4, rtol=1e-4)
    """)  # fmt: skip
    assert FORK_FAILURE.search(output), output


@pytest.mark.parametrize("how", ["set_default_device", "set_default_tensor_type"])
def test_f2_cuda_is_the_default_device(how, script):
    output = run(script, """
        import sys
        torch.manual_seed(0)
        order = torch.cat(list(torch.utils.data.DataLoader(range(12), 4, shuffle=True))).tolist()
        getattr(torch, sys.argv[1])("cuda" if sys.argv[1] == "set_default_device" else "torch.cuda.FloatTensor")
        torch.ones(1)

        def make_dataset():
            class Local(torch.utils.data.Dataset):
                def __len__(self):
                    return 12
                def __getitem__(self, index):
                    return torch.ones(3) * index, torch.full((2,), index, device="cpu")
            return Local()

        control("fork", make_dataset(), multiprocessing_context="fork")
        control("spawn", make_dataset(), multiprocessing_context="spawn")
        for workers, generator in (2, None), (0, None), (1, torch.Generator("cuda")):
            torch.manual_seed(0)
            loader = DataLoader(make_dataset(), 4, True, num_workers=workers, pin_memory=True, generator=generator)
            batches = list(loader)
            assert all(default.is_cuda and on_host.is_pinned() for default, on_host in batches), workers
            seen = [int(value) for default, _ in batches for value in default[:, 0].tolist()]
            assert seen == [value for _, on_host in batches for value in on_host[:, 0].tolist()]
            assert seen == order if generator is None else sorted(seen) == list(range(12)), (workers, seen, order)
    """, how)  # fmt: skip
    assert FORK_FAILURE.search(output), output
    assert re.search(r"stock spawn: .*local object", output), output


def test_f3_getitem_loads_a_cuda_tensors_file(script):
    output = run(script, """
        for index in range(8):
            torch.save(torch.full((3,), index, device="cuda"), f"{index}.pt")

        class Saved(torch.utils.data.Dataset):
            def __len__(self):
                return 8
            def __getitem__(self, index):
                return torch.load(f"{index}.pt")

        control("fork", Saved(), multiprocessing_context="fork")
        loaded = torch.cat(list(DataLoader(Saved(), 4, num_workers=2)))
        assert loaded.is_cuda and loaded[:, 0].tolist() == list(range(8))
    """)  # fmt: skip
    assert FORK_FAILURE.search(output), output
