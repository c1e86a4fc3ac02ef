import os
from pathlib import Path

import pytest

import pilr


@pytest.fixture(scope="session")
def data():
    folder = Path(os.environ.get("PILR_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"the public data sets are not in {folder}; set PILR_DATA")
    return folder


@pytest.fixture(params=[1, 2], ids=["one thread", "two threads"])
def threads(request):
    pilr.set_threads(request.param)
    yield request.param
    pilr.set_threads(None)
