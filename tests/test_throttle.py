from collector.throttle import Throttle


def test_a_message_that_was_held_back_does_not_delay_the_next():
    throttle = Throttle(10)
    assert [now for now in range(25) if throttle.lets_through(now)] == [0, 10, 20]


def test_each_kind_has_its_own_time():
    throttle = Throttle(10)
    assert throttle.lets_through(0, "stale")
    assert throttle.lets_through(5, "unscored")
    assert throttle.lets_through(10, "stale")
    assert not throttle.lets_through(10, "unscored")
