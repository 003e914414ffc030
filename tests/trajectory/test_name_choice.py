import pytest

from collector.errors import UsageError
from collector.trajectory.name_choice import NameChoice


def test_a_mistyped_name_gets_the_nearest_field_even_if_the_list_has_no_room_for_it():
    choice = NameChoice("--exclude", ["obs.wirst"])
    paths = [*(("info", f"sensor_{n}") for n in range(50)), ("obs", "wrist")]
    assert not any(path in choice for path in paths)
    with pytest.raises(UsageError, match=r"the nearest is 'obs\.wrist'"):
        choice.refuse_unused()
