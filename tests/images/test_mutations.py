import os

import pytest


@pytest.mark.skipif(os.name != "posix", reason="The caps need POSIX")
def test_damaged_images_are_read_or_refused_by_name(tmp_path):
    from tests.images.mutations import campaign

    outcomes = campaign(tmp_path, 370)
    assert set(outcomes) == {"read", "refused"} and min(outcomes.values()) > 70
