"""Every public name of a release still exists."""

import json

import pytest

from tests.compatibility import GOLDEN_DIRECTORY
from tests.compatibility.public_names import COLLECTORS

RELEASED_NAMES = json.loads((GOLDEN_DIRECTORY / "public_names.json").read_text())


@pytest.mark.parametrize("category", RELEASED_NAMES)
def test_released_names_still_exist(category):
    current_names = set(COLLECTORS[category]())

    assert [name for name in RELEASED_NAMES[category] if name not in current_names] == []
