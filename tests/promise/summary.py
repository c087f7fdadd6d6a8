"""The matrix as a few figures: PYTHONPATH=tests python -m promise.summary"""

from statistics import geometric_mean

from promise.entries import PAIRS
from promise.flawed import MARGIN
from promise.settings import SETTINGS
from promise.test_matrix import cases, cells

if __name__ == "__main__":
    print("The geometric mean of our distance over the replaced sampler's.")
    for wanted in PAIRS:
        found = (cell for name, entry in cases() if entry == wanted for cell in cells(SETTINGS[name], entry))
        ratios = [ours / theirs for _, _, ours, theirs in found]
        above = sum(ratio > MARGIN for ratio in ratios)
        print(f"{wanted}: {len(ratios)} cells, mean {geometric_mean(ratios):.2f}, {above} above {MARGIN}")
