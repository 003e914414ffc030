import asyncio
from contextlib import suppress

import anyio
import pytest
import sniffio

from collector.tasks import BackgroundTask, run_until_first_ends


async def returns():
    pass


async def fails():
    raise KeyError("first")


async def test_the_first_error_is_raised_once_a_job_that_swallows_cancellations_has_ended():
    async def stubborn():
        try:
            for _ in range(3):
                with suppress(asyncio.CancelledError):
                    await anyio.sleep_forever()
            await anyio.sleep_forever()
        finally:
            ended.append(True)

    ended = []
    with pytest.raises(KeyError, match="first"):
        await run_until_first_ends(stubborn, fails)
    assert ended


@pytest.mark.parametrize("job", [returns, fails])
@pytest.mark.parametrize("turns", range(8))
async def test_a_cancellation_is_not_lost_whenever_it_comes(job, turns):
    async def caller():
        with suppress(KeyError):
            await run_until_first_ends(job, anyio.sleep_forever)
        await asyncio.sleep(30)

    task = asyncio.create_task(caller())
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_stop_raises_the_jobs_error():
    with pytest.raises(KeyError):
        await BackgroundTask(fails, anyio.sleep_forever, 60).stop()


async def test_a_task_that_is_started_from_a_trio_context_stops_after_its_grace():
    token = sniffio.current_async_library_cvar.set("trio")
    try:
        await BackgroundTask(anyio.sleep_forever, anyio.sleep_forever, 0.01).stop()
    finally:
        sniffio.current_async_library_cvar.reset(token)
    assert asyncio.all_tasks() == {asyncio.current_task()}
