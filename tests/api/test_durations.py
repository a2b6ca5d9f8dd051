import pytest

from deviceapi.internal.codec.durations import seconds


@pytest.mark.parametrize(("short", "whole"), [("90", "90s"), ("1m30", "1m30s")])
def test_the_unit_of_seconds_may_be_left_out(short, whole):
    assert seconds(short) == seconds(whole) == 90


@pytest.mark.parametrize(("short", "whole", "expected"), [("1h30", "1h30m", 5400), ("1d12", "1d12h", 129_600)])
def test_a_number_with_no_unit_after_hours_or_days_is_refused(short, whole, expected):
    with pytest.raises(ValueError, match=f"'{short}' is ambiguous, because its last number has no unit.*'{whole}'"):
        seconds(short)
    assert seconds(whole) == expected


@pytest.mark.parametrize("text", ["", "h30", "1h.", "1h3.0.0", "1h 30", "-1h30", "1H30"])
def test_what_is_no_duration_is_quoted_as_typed(text):
    with pytest.raises(ValueError, match="is not a duration") as refusal:
        seconds(text)
    assert str(refusal.value).startswith(repr(text))
