import pytest

from tests.tasks.tracking import data


@pytest.fixture(scope="session")
def films(tmp_path_factory):
    return data.write_films(tmp_path_factory.mktemp("films"))
