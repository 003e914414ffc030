"""Recording many environments at once, with no Python loop over them.

| file          | runs on        | does                                             |
| ------------- | -------------- | ------------------------------------------------ |
| `recorder.py` | the actor      | holds each call's steps until they make a batch  |
| `labels.py`   | the actor      | checks labels as they are set                    |
| `steps.py`    | both           | checks and copies a call; joins a batch's calls  |
| `device.py`   | both           | the same, for tensors on a GPU                   |
| `parts.py`    | the I/O thread | cuts a batch into each environment's parts       |
| `blocks.py`   | the I/O thread | packs those parts into blocks                    |
| `marks.py`    | the I/O thread | notes what makes up a rollout, and packs its end |
| `handover.py` | the actor      | goes on with the open episodes one by one        |
"""
