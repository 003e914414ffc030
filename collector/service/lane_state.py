"""The state of a lane, and the events that change it.

| state      | new records | its sink                                |
| ---------- | ----------- | --------------------------------------- |
| `IDLE`     | are added   | none: the lane is new, or between sinks |
| `RUNNING`  | are added   | delivers                                |
| `DRAINING` | are added   | delivers what is left, and then ends    |
| `STOPPING` | are added   | settles what it holds, and then ends    |
| `RETIRING` | are not     | delivers what is left, and then ends    |
| `LEAVING`  | are not     | settles what it holds, and then ends    |
| `PARKED`   | are not     | none: the backlog waits for its return  |

The last three are those of a sink that is not in the settings. An event that the table of
transitions does not list for a state leaves that state as it is.
"""

from enum import Enum, auto


class LaneEvent(Enum):
    START = auto()  # it is given a sink
    DRAIN = auto()  # the collector is shutting down
    STOP = auto()  # the sink must end, whatever is left
    SINK_ENDED = auto()
    REMOVE = auto()  # the sink has left the settings
    RESTORE = auto()  # it is back in them


class LaneState(Enum):
    IDLE = auto()
    RUNNING = auto()
    DRAINING = auto()
    STOPPING = auto()
    RETIRING = auto()
    LEAVING = auto()
    PARKED = auto()

    def after(self, event: LaneEvent) -> "LaneState":
        return _TRANSITIONS[self].get(event, self)


_State, _Event = LaneState, LaneEvent

_TRANSITIONS: dict[LaneState, dict[LaneEvent, LaneState]] = {
    _State.IDLE: {_Event.START: _State.RUNNING, _Event.REMOVE: _State.PARKED},
    _State.RUNNING: {
        _Event.DRAIN: _State.DRAINING,
        _Event.STOP: _State.STOPPING,
        _Event.REMOVE: _State.RETIRING,
        _Event.SINK_ENDED: _State.IDLE,
    },
    _State.DRAINING: {_Event.STOP: _State.STOPPING, _Event.SINK_ENDED: _State.IDLE},
    _State.STOPPING: {_Event.SINK_ENDED: _State.IDLE},
    _State.RETIRING: {
        _Event.STOP: _State.LEAVING,
        _Event.RESTORE: _State.STOPPING,
        _Event.SINK_ENDED: _State.PARKED,
    },
    _State.LEAVING: {_Event.RESTORE: _State.STOPPING, _Event.SINK_ENDED: _State.PARKED},
    _State.PARKED: {_Event.RESTORE: _State.IDLE},
}

REMOVED = frozenset({_State.RETIRING, _State.LEAVING, _State.PARKED})
ENDS_WHEN_EMPTY = frozenset({_State.DRAINING, _State.RETIRING})
GIVES_RECORDS = frozenset({_State.RUNNING, *ENDS_WHEN_EMPTY})
