from deviceapi.internal.runtime.backoff import Backoff


def test_pauses_double_up_to_the_longest_and_begin_again_after_a_reset():
    backoff = Backoff(1, 5)
    for _ in range(2):
        for ceiling in (1, 2, 4, *[5] * 2000):
            assert ceiling / 2 <= backoff.next_pause() <= ceiling
        backoff.reset()


def test_those_who_fail_together_do_not_retry_together():
    assert len({Backoff(1, 5).next_pause() for _ in range(10)}) > 1
