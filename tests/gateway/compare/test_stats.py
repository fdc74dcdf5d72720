import random

from gateway.compare.stats import fails_more_often, shift, summarise_latency


def test_percentiles_are_of_the_samples():
    summary = summarise_latency(range(100, 0, -1))
    assert (summary.p50_ms, summary.p95_ms) == (50.5, 95)


def test_the_interval_has_the_ranks_of_the_sign_test():
    assert shift([0] * 5, range(1, 6)) is None
    for count, ranks in {6: (1, 6), 30: (10, 21), 100: (40, 61)}.items():
        found = shift([0] * count, range(1, count + 1))
        assert (found.low_ms, found.high_ms) == ranks


def test_the_interval_covers_a_known_shift_of_skewed_samples_nineteen_times_in_twenty():
    generator = random.Random(7)

    def samples(extra):
        return [generator.lognormvariate(0, 1) + extra for _ in range(30)]

    found = [shift(samples(0), samples(3)) for _ in range(1000)]
    assert 940 <= sum(it.low_ms <= 3 <= it.high_ms for it in found) <= 975
    assert all(it.measurable for it in found)
    assert sum(shift(samples(0), samples(0)).measurable for _ in range(1000)) <= 60


def test_equal_servers_show_a_measurable_row_in_at_most_one_comparison_in_twenty():
    generator = random.Random(7)

    def comparison(rows):
        def samples():
            return [generator.lognormvariate(0, 1) for _ in range(30)]

        return [shift(samples(), samples(), among=rows) for _ in range(rows)]

    found = [comparison(8) for _ in range(500)]
    assert sum(any(row.measurable for row in rows) for rows in found) <= 25
    # The intervals alone would raise a false alarm in about three comparisons in ten.
    assert 120 <= sum(any(not row.low_ms <= 0 <= row.high_ms for row in rows) for rows in found) <= 180


def test_a_shift_of_half_the_jitter_stays_measurable_among_many_rows():
    generator = random.Random(7)

    def samples(extra):
        return [generator.uniform(0, 2) + extra for _ in range(30)]

    assert sum(shift(samples(0), samples(1), among=8).measurable for _ in range(200)) >= 190


def test_failing_more_often_takes_more_than_chance_and_only_counts_against_b():
    never, often, seldom = ([turn < failures for turn in range(30)] for failures in (0, 10, 3))
    assert fails_more_often(never, often)
    assert not fails_more_often(never, seldom)
    assert not fails_more_often(often, never)
    assert not fails_more_often(often, often[::-1])
