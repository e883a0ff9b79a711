"""The list in which callers wait for a lane or a credit."""

import sys
import threading

import pytest

from cotile._transport.waiting import FOREVER, WaitList, finish
from tests.daemon import until


@pytest.mark.parametrize("step", range(10))
def test_ctrl_c_at_any_step_of_a_wake_up_loses_no_later_one(step):
    waiting, free, steps = WaitList(), [], iter(range(100))

    async def attempt():
        return free.pop() if free else None

    def interrupt(*_):
        if next(steps) == step:
            raise KeyboardInterrupt

    thread = threading.Thread(target=lambda: finish(waiting.take(attempt, FOREVER)), daemon=True)
    thread.start()
    until(lambda: sys._current_frames()[thread.ident].f_code.co_name == "acquire")
    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(interrupt)
        waiting.wake()
    free.append(True)
    waiting.wake()
    thread.join(30)
    assert not thread.is_alive()
