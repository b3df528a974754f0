from hypothesis import given
from hypothesis import strategies as st

from headrace.scheduling.waiting import MOST_PASSES, WaitingQueue


class Waiter:
    def __init__(self, priority):
        self.priority = priority


@given(st.lists(st.integers(-2, 2) | st.none(), max_size=80))
def test_the_most_urgent_is_next_unless_the_longest_waiter_has_been_passed_enough(moves):
    """A number arrives with that priority, and None admits the next."""
    queue, waiting, passes = WaitingQueue(), [], 0
    for priority in moves:
        if priority is not None:
            waiting.append(Waiter(priority))
            queue.add(waiting[-1])
        elif waiting:
            order = list(queue)
            due = waiting[0] if passes == MOST_PASSES else min(waiting, key=lambda w: w.priority)
            passes = 0 if due is waiting[0] else passes + 1
            assert order[0] is due
            queue.admit(due)
            waiting.remove(due)
            assert list(queue) == order[1:]
    assert sorted(queue, key=waiting.index) == waiting
