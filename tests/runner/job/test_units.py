"""Times and sizes, against the standard library's arithmetic."""

import contextlib
import math
from datetime import timedelta
from fractions import Fraction

from hypothesis import example, given
from hypothesis import strategies as st

from runner.job.schema import Resources
from runner.job.units import parse_megabytes, parse_minutes
from tests.support.properties import SEEDED

SIXTIETHS = st.integers(0, 59)


@SEEDED
@given(st.integers(0, 400), st.integers(0, 99), SIXTIETHS, SIXTIETHS)
def test_each_spelling_of_a_time_gives_its_minutes_rounded_up(days, hours, minutes, seconds):
    spellings = {
        f"{days}-{hours}": timedelta(days, hours=hours),
        f"{days}-{hours:02}:{minutes:02}": timedelta(days, hours=hours, minutes=minutes),
        f"{days}-{hours}:{minutes}:{seconds:02}": timedelta(days, seconds, hours=hours, minutes=minutes),
        f"{hours}:{minutes:02}:{seconds:02}": timedelta(0, seconds, hours=hours, minutes=minutes),
        f"{days:03}": timedelta(minutes=days),
    }
    for text, span in spellings.items():
        assert not span or parse_minutes(text) == math.ceil(span / timedelta(minutes=1))


@SEEDED
@given(st.decimals("0.001", 900, places=3), st.sampled_from("MGT"), st.sampled_from(["{}", "{}B", " {}iB"]))
def test_each_spelling_of_a_size_gives_its_megabytes_rounded_up(number, letter, unit):
    text, megabytes = f"{number}{unit.format(letter)}", math.ceil(Fraction(number) * 1024 ** "MGT".index(letter))
    assert parse_megabytes(text) == parse_megabytes(text.lower()) == megabytes


@SEEDED
@given(st.builds("{}{}".format, st.integers(0, 10**9), st.sampled_from(["", "-23", ":59:59", "M", ".5G", "T"])))
@example("9999999")
@example("99999:59:59")
@example("1000T")
def test_what_is_accepted_can_be_read_again_from_a_runs_job_file(text):
    accepted = Resources()
    with contextlib.suppress(ValueError):
        accepted = Resources.model_validate({"memory_per_device" if text[-1] in "MGT" else "time": text})
    assert Resources.model_validate(accepted.model_dump(mode="json")) == accepted
