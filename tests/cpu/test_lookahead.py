"""Finding the prefetch distance, on made-up timings."""

import numpy as np
import pytest

from glassgpt.cpu.lookahead import DISTANCES, Lookahead


def distances_used(lookahead, best, speeds):
    """Jobs take a third longer at any distance but the best."""
    used = []
    for speed in speeds:
        used.append(lookahead.distance)
        lookahead.record((3 if used[-1] == best else 4) / speed)
    return np.array(used)


@pytest.mark.parametrize("best", DISTANCES)
def test_it_soon_finds_the_best_and_seldom_leaves_it(best):
    used = distances_used(Lookahead(), best, np.ones(3000))
    assert np.mean(used[20:120] == best) > 0.85
    assert np.mean(used[1000:] == best) > 0.98


@pytest.mark.parametrize("best", DISTANCES)
def test_noise_and_drift_do_not_mislead_it(best):
    speeds = np.random.default_rng(0).lognormal(0, 0.1, 3000) * (2 + np.sin(np.arange(3000) / 100))
    assert np.mean(distances_used(Lookahead(), best, speeds) == best) > 0.9


def test_it_follows_a_change():
    lookahead = Lookahead()
    distances_used(lookahead, DISTANCES[1], np.ones(3000))
    assert np.mean(distances_used(lookahead, DISTANCES[2], np.ones(1000))[200:] == DISTANCES[2]) > 0.95
