from importlib.metadata import version

import pytest

from tools import release


def test_every_place_states_the_same_version():
    assert set(release.stated_versions().values()) == {version("trainmaster")}


def test_a_tag_of_another_version_publishes_nothing(tmp_path):
    with pytest.raises(SystemExit, match=r"The tag is v99\.0\.0, but pyproject\.toml says"):
        release.main("v99.0.0", "registry.example.com/team/", str(tmp_path))
    assert not list(tmp_path.iterdir())
