import pathlib

import pytest
from helpers import need

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(("name", "framework"), [("gluon_augmentation", "mxnet"), ("torch_gpu_preprocessing", "torch")])
def test_it_learns(name, framework, script):
    need(framework)
    need("sklearn")
    done = script((EXAMPLES / f"{name}.py").read_text(), 2)
    assert float(done.stdout.split()[-1]) > 0.7, done.stdout
