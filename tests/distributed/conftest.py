import pytest

from tests.support.world import World


@pytest.fixture(scope="package")
def worlds(tmp_path_factory):
    """By their size. Each starts once, and serves all tests."""
    with (
        World(2, tmp_path_factory.mktemp("two")) as two,
        World(3, tmp_path_factory.mktemp("three")) as three,
        World(4, tmp_path_factory.mktemp("four")) as four,
    ):
        yield {2: two, 3: three, 4: four}


@pytest.fixture(params=[2, 3, 4])
def world(request, worlds):
    return worlds[request.param]
